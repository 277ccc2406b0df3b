//! What each option means. C gives names and texts, and Python turns its arguments into those.

mod reader;

use aotload::{Backend, LoadMode, LoadOptions};
use aotload_engine::{EngineOptions, Prompt, Request};
use reader::Result;
pub use reader::{InvalidOption, Named, Reader};

/// Calls a builder's method for each value that was given.
trait With: Sized {
    fn with<T>(self, values: impl IntoIterator<Item = T>, set: impl Fn(Self, T) -> Self) -> Self {
        values.into_iter().fold(self, set)
    }
}

impl With for LoadOptions {}
impl With for EngineOptions {}

/// Those that a model and an engine both take.
fn loading(given: &mut Reader) -> Result<LoadOptions> {
    let modes = [LoadMode::Mmap, LoadMode::Read, LoadMode::Direct];
    let device = given.automatic("device", "cpu, cuda, cuda:N", |text| text.parse().ok())?;
    Ok(LoadOptions::new()
        .with(given.texts("model")?, LoadOptions::model)
        .with(device, LoadOptions::device)
        .with(given.count("threads")?, LoadOptions::threads)
        .with(given.paths("weights"), LoadOptions::weights)
        .with(given.count("seed")?, LoadOptions::seed)
        .with(given.count("exporter_cores")?, LoadOptions::exporter_cores)
        .with(given.choice("backend", &[Backend::Native, Backend::Libtorch])?, LoadOptions::backend)
        .with(given.paths("libtorch"), LoadOptions::libtorch)
        .with(given.paths("op_library"), LoadOptions::operator_library)
        .with(given.size("memory")?, LoadOptions::memory)
        .with(given.size("device_memory")?, LoadOptions::device_memory)
        .with(given.size("reserve")?, LoadOptions::reserve)
        .with(given.switch("offload")?, LoadOptions::offload)
        .with(given.switch("cuda_graphs")?, LoadOptions::cuda_graphs)
        .with(given.choice("load_mode", &modes)?, LoadOptions::load_mode)
        .with(given.size("chunk_size")?, |options, bytes| options.chunk_bytes(bytes as usize))
        .with(given.count("readers")?, LoadOptions::readers))
}

/// For a model that is called on tensors.
pub fn of_model(given: &mut Reader) -> Result<LoadOptions> {
    Ok(loading(given)?
        .with(given.count("runners")?, LoadOptions::runners)
        .with(given.switch("defer_weights")?, LoadOptions::defer_weights)
        .with(given.switch("check_inputs")?, LoadOptions::check_inputs)
        .with(given.switch("trust_inputs")?, LoadOptions::trust_inputs)
        .with(given.switch("allow_small_sizes")?, LoadOptions::allow_small_sizes))
}

/// For a language model.
pub fn of_engine(given: &mut Reader) -> Result<EngineOptions> {
    Ok(EngineOptions::new()
        .load_options(loading(given)?)
        .parallel(1)
        .with(given.paths("tokenizer"), EngineOptions::tokenizer)
        .with(given.paths("chat_template"), EngineOptions::chat_template)
        .with(given.size("kv_memory")?, EngineOptions::kv_memory)
        .with(given.switch("speculation")?, EngineOptions::speculation)
        .with(given.count("prefill_chunk")?, EngineOptions::prefill_chunk))
}

/// For one text.
pub fn of_request(prompt: Prompt, given: &mut Reader) -> Result<Request> {
    let mut request = Request::new(prompt);
    request.max_new_tokens = given.count("max_new_tokens")?.unwrap_or(request.max_new_tokens);
    request.min_new_tokens = given.count("min_new_tokens")?.unwrap_or_default();
    request.stop_texts = given.texts("stop")?;
    request.ignores_eos = given.switch("ignore_eos")?.unwrap_or_default();
    let sampling = &mut request.sampling;
    for (name, value, _) in sampling.numbers() {
        *value = given.number(name)?;
    }
    sampling.top_k = given.count("top_k")?;
    sampling.seed = given.count("seed")?;
    sampling.presence_penalty = given.number("presence_penalty")?.unwrap_or_default();
    sampling.frequency_penalty = given.number("frequency_penalty")?.unwrap_or_default();
    Ok(request)
}
