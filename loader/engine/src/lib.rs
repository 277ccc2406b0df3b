//! Generates text from a language model that [`aotload`] has loaded.
//!
//! The interface is not stable yet. Remarks go to the [`log`] crate, and nothing is printed.
//!
//! ```
//! use aotload_engine::{Error, LanguageModel, PREFILL_CHUNK, Request, Sampler, generate};
//! use aotload_text::{Tokenizer, TokenizerFiles};
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
//! let path = "fixtures/demo/stories.pt2".as_ref();
//! // SAFETY: we trust this artifact, and `LanguageModel` checks its inputs.
//! let model = unsafe { aotload::LoadOptions::new().check_inputs(false).load(path) }?;
//! let mut model = LanguageModel::new(model, path, PREFILL_CHUNK)?;
//! let tokenizer = Tokenizer::new(TokenizerFiles::read("fixtures/demo".as_ref())?)?;
//!
//! let prompt = tokenizer.encode("Once upon a")?;
//! let request = Request { tokenizer: Some(&tokenizer), ..Request::new(&prompt, 1) };
//! let generated = generate::<Error>(&mut model, &request, &mut Sampler::greedy(), |_| Ok(()))?;
//! assert_eq!(generated.text, " time");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod convention;
mod error;
mod generate;
mod kv_cache;
mod language_model;
mod sampler;
mod stop_filter;

pub use convention::context_of;
pub use error::Error;
pub use generate::{Generated, Request, StopReason, generate};
pub use kv_cache::Reuse;
pub use language_model::{LanguageModel, PREFILL_CHUNK};
pub use sampler::{Sampler, Sampling};

type Result<T, E = Error> = std::result::Result<T, E>;
