//! Generates text from a language model that [`aotload`] loads: many sequences at once from a
//! package of format 2, and one at a time from any other file.
//!
//! ```
//! use aotload_engine::{EngineOptions, Request};
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
//! // SAFETY: we trust this artifact, which is native code.
//! let mut engine = unsafe { EngineOptions::new().load("fixtures/demo/stories.pt2") }?;
//! let mut request = Request::new("Once upon a");
//! request.max_new_tokens = 1;
//! request.sampling.temperature = Some(0.0);
//! assert_eq!(engine.generate([request])?[0].text, " time");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Engine::generate`] and [`Engine::stream`] serve most programs. A server drives the engine
//! itself, with [`Engine::add`], [`Engine::step`] and [`Engine::cancel`]. Remarks go to the [`log`]
//! crate, and nothing is printed.

#![deny(unsafe_code)]

mod completion;
mod encoder;
mod engine;
mod error;
mod generation_config;
mod language_model;
mod load;
mod logprobs;
mod memory;
mod options;
mod paged;
mod request;
mod sampler;
mod sequence;
mod single;
mod stop_filter;
mod stream;

pub use aotload_text::{Message, Role, Variables};
pub use completion::{Completion, Event, Piece, RequestId, StopReason};
pub use encoder::Encoder;
pub use engine::Engine;
pub use error::Error;
pub use logprobs::Logprob;
pub use memory::MemoryEstimate;
pub use options::{EngineOptions, PREFILL_CHUNK, TokenizerNeed};
pub use request::{LogitsMask, Prompt, Request, Reuse};
pub use sampler::Sampling;
pub use stream::Stream;

type Result<T, E = Error> = std::result::Result<T, E>;
