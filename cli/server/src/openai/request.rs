//! Reads a request, as far as that needs no model.

use std::collections::BTreeMap;

use aotload_engine::{Prompt, Request, Reuse, Sampling};
use aotload_text::{Message, Variables};
use serde::Deserialize;
use serde_json::Value;

use super::fields::{Fields, is_nothing, unsupported};
use super::format::{self, AskedFormat};
use super::tools::OfferedTools;
use super::{Endpoint, lacking, messages};
use crate::Settings;
use crate::error::ApiError;

/// OpenAI's default for a completion. A chat has none.
const COMPLETION_TOKENS: usize = 16;
const MOST_STOPS: usize = 16;
const MOST_STOP_BYTES: usize = 1024;
const MOST_STOP_TOKENS: usize = 1024;
const MOST_SALT_BYTES: usize = 1024;
const MOST_SAMPLES: usize = 128;
/// For all of a request's prompts together.
const MOST_CHOICES: usize = 256;
const MOST_ALTERNATIVES: usize = 20;

pub struct ParsedRequest {
    pub model: Option<String>,
    pub input: Input,
    /// What all prompts share. Its own prompt is empty.
    pub request: Request,
    pub format: Option<AskedFormat>,
    pub streams: bool,
    pub streams_usage: bool,
}

pub enum Input {
    Chat(Chat),
    Text { prompts: Vec<Prompt>, echoes: bool },
}

pub struct Chat {
    pub messages: Vec<Message>,
    pub variables: Variables,
    pub tools: Option<OfferedTools>,
    pub reasoning_effort: Option<String>,
}

pub fn parse(
    endpoint: Endpoint,
    fields: &mut Fields,
    settings: &Settings,
) -> Result<ParsedRequest, ApiError> {
    lacking::check(fields, endpoint)?;
    let mut request = generation(fields, endpoint, settings)?;
    let input = match endpoint {
        Endpoint::Chat => Input::Chat(chat(fields)?),
        Endpoint::Text => {
            let echoes = fields.flag("echo")?;
            request.prompt_logprobs = request.logprobs.filter(|_| echoes);
            Input::Text { prompts: prompts(fields.value("prompt"), request.samples)?, echoes }
        }
    };
    let stream_options = Fields::new(fields.get("stream_options")?.unwrap_or_default());
    Ok(ParsedRequest {
        model: fields.value("model").as_str().map(String::from),
        input,
        request,
        format: format::parse(fields)?,
        streams: fields.flag("stream")?,
        streams_usage: stream_options.flag("include_usage")?,
    })
}

fn chat(fields: &mut Fields) -> Result<Chat, ApiError> {
    let mut variables: Variables = fields.get("chat_template_kwargs")?.unwrap_or_default();
    if variables.get("tools").is_some_and(|it| !is_nothing(it)) {
        let message = "tools belong in the request's own field of that name";
        return Err(ApiError::invalid("chat_template_kwargs", message));
    }
    for name in ["add_generation_prompt", "continue_final_message"] {
        variables.extend(fields.get::<bool>(name)?.map(|it| (name.into(), it.into())));
    }
    match fields.take("documents") {
        documents if is_nothing(&documents) => {}
        documents => _ = variables.insert("documents".into(), documents),
    }
    Ok(Chat {
        messages: messages::parse(fields.take("messages"))?,
        variables,
        tools: OfferedTools::parse(fields)?,
        reasoning_effort: fields.get("reasoning_effort")?,
    })
}

fn prompts(given: &Value, samples: usize) -> Result<Vec<Prompt>, ApiError> {
    let all = match given.as_array().map(Vec::as_slice) {
        Some(several @ [first, ..]) if !first.is_number() => several,
        _ => std::slice::from_ref(given),
    };
    if all.len() * samples > MOST_CHOICES {
        let message = format!("the number of prompts times n must be at most {MOST_CHOICES}");
        return Err(ApiError::invalid("prompt", message));
    }
    let prompt = |one: &Value| {
        let tokens = || Vec::deserialize(one).ok().map(Prompt::Tokens);
        one.as_str().map(Prompt::from).or_else(tokens)
    };
    all.iter().map(prompt).collect::<Option<_>>().ok_or_else(|| {
        let message = "prompt must be a string, a list of token ids, or a list of either";
        ApiError::invalid("prompt", message)
    })
}

fn generation(
    fields: &Fields,
    endpoint: Endpoint,
    settings: &Settings,
) -> Result<Request, ApiError> {
    let mut request = Request::new(Vec::<u32>::new());
    // llama.cpp takes -1 for no limit.
    let limit = |name| fields.within(name, -1..=i64::from(u32::MAX));
    let asked = limit("max_completion_tokens")?.or(limit("max_tokens")?).or(limit("n_predict")?);
    let usual = if endpoint == Endpoint::Text { COMPLETION_TOKENS } else { usize::MAX };
    let most = asked.map_or(usual, |it| it.try_into().unwrap_or(usize::MAX));
    request.max_new_tokens = most.min(settings.max_new_tokens);
    request.min_new_tokens = fields.within("min_tokens", 0..=request.max_new_tokens)?.unwrap_or(0);
    let count = |name| fields.within(name, 1..=MOST_SAMPLES);
    request.samples = count("n")?.or(count("n_cmpl")?).unwrap_or(1);
    if fields.get("best_of")?.is_some_and(|it: usize| it != request.samples && it != 1) {
        return Err(unsupported("best_of", "a best_of that differs from n"));
    }
    request.sampling = sampling(fields, &settings.sampling)?;
    request.stop_texts = stop_texts(fields)?.unwrap_or_else(|| settings.stop_texts.clone());
    request.stop_tokens = fields.get("stop_token_ids")?.unwrap_or_default();
    if request.stop_tokens.len() > MOST_STOP_TOKENS {
        let message = format!("stop_token_ids takes up to {MOST_STOP_TOKENS} ids");
        return Err(ApiError::invalid("stop_token_ids", message));
    }
    request.ignores_eos = fields.flag("ignore_eos")?;
    request.cache_salt = fields.get("cache_salt")?.unwrap_or_default();
    if request.cache_salt.len() > MOST_SALT_BYTES {
        let message = format!("cache_salt takes up to {MOST_SALT_BYTES} bytes");
        return Err(ApiError::invalid("cache_salt", message));
    }
    if fields.get("cache_prompt")? == Some(false) {
        request.reuse = Reuse::Nothing;
    }
    request.logprobs = alternatives(fields, endpoint)?;
    Ok(request)
}

/// How many to give beside each token's logprob, if that is asked for.
fn alternatives(fields: &Fields, endpoint: Endpoint) -> Result<Option<usize>, ApiError> {
    let count = |name| fields.within(name, 0..=MOST_ALTERNATIVES);
    match (endpoint, fields.value("logprobs")) {
        (Endpoint::Text, Value::Bool(is_asked)) => Ok(is_asked.then_some(0)),
        (Endpoint::Text, _) => count("logprobs"),
        (Endpoint::Chat, _) => {
            match (fields.flag("logprobs")?, count("top_logprobs")?.unwrap_or(0)) {
                (false, 1..) => {
                    Err(ApiError::invalid("top_logprobs", "top_logprobs needs logprobs: true"))
                }
                (is_asked, count) => Ok(is_asked.then_some(count)),
            }
        }
    }
}

fn sampling(fields: &Fields, usual: &Sampling) -> Result<Sampling, ApiError> {
    let biases: BTreeMap<u32, f32> = fields.get("logit_bias")?.unwrap_or_default();
    if biases.values().any(|bias| bias.abs() > 100.0) {
        return Err(ApiError::invalid("logit_bias", "a bias must be from -100 to 100"));
    }
    let seed =
        fields.get("seed").or_else(|_| fields.get("seed").map(|it| it.map(i64::cast_unsigned)))?;
    let mut sampling = Sampling::default();
    for (name, value, range) in sampling.numbers() {
        // OpenAI's own limit.
        *value = fields.within(name, if name == "temperature" { 0.0..=2.0 } else { range })?;
    }
    // Other servers take -1 for all.
    sampling.top_k = fields.within("top_k", -1..=i32::MAX)?.map(|it| it.max(0) as usize);
    let llama_cpps = fields.within("repeat_penalty", 0.01..=100.0)?;
    sampling.repetition_penalty = sampling.repetition_penalty.or(llama_cpps);
    sampling.presence_penalty = fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    sampling.frequency_penalty = fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    (sampling.seed, sampling.biases) = (seed, biases);
    // llama.cpp's window for all three penalties.
    let has_penalty = sampling.repetition_penalty.is_some_and(|it| it != 1.0)
        || (sampling.presence_penalty, sampling.frequency_penalty) != (0.0, 0.0);
    if fields.get("repeat_last_n")?.is_some_and(|it: i64| it != -1) && has_penalty {
        return Err(unsupported("repeat_last_n", "a penalty for only the last tokens"));
    }
    Ok(sampling.or(usual))
}

fn stop_texts(fields: &Fields) -> Result<Option<Vec<String>>, ApiError> {
    let one = fields.value("stop").as_str().map(|text| vec![text.to_owned()]);
    let Some(mut texts) = one.map_or_else(|| fields.get("stop"), |it| Ok(Some(it)))? else {
        return Ok(None);
    };
    texts.retain(|text| !text.is_empty());
    if texts.len() > MOST_STOPS || texts.iter().any(|text| text.len() > MOST_STOP_BYTES) {
        let message =
            format!("stop takes up to {MOST_STOPS} texts of up to {MOST_STOP_BYTES} bytes");
        return Err(ApiError::invalid("stop", message));
    }
    Ok(Some(texts))
}
