//! The arguments of a generation, as the engine's requests.

use std::collections::BTreeMap;
use std::sync::Arc;

use aotload_bindings::options::of_request;
use aotload_engine::{LogitsMask, Prompt, Request};
use pyo3::prelude::*;

use crate::errors::InputError;
use crate::options::Options;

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
    shared_with_c: Options,
    samples: usize,
    logit_bias: BTreeMap<u32, f32>,
    stop_tokens: Vec<u32>,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    allowed_tokens: Option<Py<PyAny>>,
    chat_template_kwargs: String,
}

impl Settings {
    pub fn requests(self, prompts: Vec<GivenPrompt>) -> PyResult<Vec<Request>> {
        let mut shared = self.shared_with_c.read(|given| of_request("".into(), given))?;
        (shared.samples, shared.stop_tokens) = (self.samples, self.stop_tokens);
        (shared.logprobs, shared.prompt_logprobs) = (self.logprobs, self.prompt_logprobs);
        (shared.sampling.biases, shared.mask) = (self.logit_bias, self.allowed_tokens.map(mask_of));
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
