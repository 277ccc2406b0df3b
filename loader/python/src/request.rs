//! The arguments of a generation, as the engine's requests.

use std::collections::BTreeMap;
use std::sync::Arc;

use aotload_engine::{LogitsMask, Prompt, Request};
use pyo3::prelude::*;

use crate::errors::InputError;

#[derive(FromPyObject)]
pub enum GivenPrompt {
    Text(String),
    Chat {
        /// As JSON.
        #[pyo3(item)]
        messages: String,
    },
    Tokens(Vec<u32>),
}

impl GivenPrompt {
    /// `variables` are the template's arguments, as JSON.
    pub fn into_prompt(self, variables: &str) -> PyResult<Prompt> {
        let wrong =
            |what: &str, error| InputError::new_err(format!("{what} cannot be used: {error}"));
        Ok(match self {
            Self::Text(text) => Prompt::Text(text),
            Self::Tokens(tokens) => Prompt::Tokens(tokens),
            Self::Chat { messages } => Prompt::Chat(
                serde_json::from_str(&messages).map_err(|it| wrong("the messages", it))?,
                serde_json::from_str(variables).map_err(|it| wrong("chat_template_kwargs", it))?,
            ),
        })
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Settings {
    max_new_tokens: Option<usize>,
    min_new_tokens: usize,
    samples: usize,
    temperature: Option<f64>,
    top_k: Option<usize>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    repetition_penalty: Option<f64>,
    presence_penalty: f64,
    frequency_penalty: f64,
    logit_bias: BTreeMap<u32, f32>,
    seed: Option<u64>,
    stop: Vec<String>,
    stop_tokens: Vec<u32>,
    ignore_eos: bool,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    allowed_tokens: Option<Py<PyAny>>,
    chat_template_kwargs: String,
}

impl Settings {
    pub fn requests(self, prompts: Vec<GivenPrompt>) -> PyResult<Vec<Request>> {
        let mut shared = Request::new("");
        shared.max_new_tokens = self.max_new_tokens.unwrap_or(usize::MAX);
        (shared.min_new_tokens, shared.samples) = (self.min_new_tokens, self.samples);
        (shared.stop_texts, shared.stop_tokens) = (self.stop, self.stop_tokens);
        (shared.logprobs, shared.prompt_logprobs) = (self.logprobs, self.prompt_logprobs);
        (shared.ignores_eos, shared.mask) = (self.ignore_eos, self.allowed_tokens.map(mask_of));
        let sampling = &mut shared.sampling;
        (sampling.temperature, sampling.top_k) = (self.temperature, self.top_k);
        (sampling.top_p, sampling.min_p) = (self.top_p, self.min_p);
        (sampling.biases, sampling.seed) = (self.logit_bias, self.seed);
        sampling.repetition_penalty = self.repetition_penalty;
        sampling.presence_penalty = self.presence_penalty;
        sampling.frequency_penalty = self.frequency_penalty;
        let request = |prompt: GivenPrompt| {
            let mut request = shared.clone();
            request.prompt = prompt.into_prompt(&self.chat_template_kwargs)?;
            Ok(request)
        };
        prompts.into_iter().map(request).collect()
    }
}

/// `allowed_tokens` takes the new tokens so far, and gives those that may follow, or `None` for all.
fn mask_of(allowed_tokens: Py<PyAny>) -> LogitsMask {
    Arc::new(move |_sample, tokens, logits| {
        let ask = |py: Python| -> PyResult<Option<Vec<usize>>> {
            let given = allowed_tokens.bind(py).call1((tokens,))?;
            (!given.is_none())
                .then(|| given.try_iter()?.map(|it| it?.extract()).collect())
                .transpose()
        };
        let Some(allowed) = Python::attach(ask)? else { return Ok(()) };
        let mut kept = vec![f32::NEG_INFINITY; logits.len()];
        for token in allowed {
            let beyond =
                || InputError::new_err(format!("allowed_tokens gave {token}, which is no token"));
            kept[token] = *logits.get(token).ok_or_else(beyond)?;
        }
        logits.copy_from_slice(&kept);
        Ok(())
    })
}
