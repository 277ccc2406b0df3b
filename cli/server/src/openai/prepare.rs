//! Makes the engine's requests of what a client asked for. This encodes prompts and compiles
//! grammars, so it must run off the threads of HTTP and of the model.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use aotload_engine::{Encoder, Error, LogitsMask, Prompt, Request};
use aotload_text::{
    AnswerFormat, AnswerReader, ChatTemplate, Constraint, Content, Error as TextError, Tokenizer,
    ToolSyntax, Variables,
};
use axum::http::StatusCode;

use super::choice::{Choice, Origin};
use super::fields::{is_nothing, refused, unsupported};
use super::request::{Chat, Input, ParsedRequest};
use super::response::{Answer, Envelope};
use super::{Endpoint, logprobs};
use crate::claim::Claim;
use crate::error::ApiError;
use crate::worker::events::logprob_bytes;

/// Of a request's prompts, with their alternatives. Each takes about 30 bytes in the response.
const MOST_PROMPT_LOGPROBS: usize = 1 << 21;
/// A choice and its sequence, before they have any token.
const CHOICE_BYTES: usize = 2 << 10;
/// A choice's own state in a grammar, at its start.
const PARSER_BYTES: usize = 64 << 10;

pub struct Preparer<'a> {
    pub encoder: &'a Encoder,
    /// What the client knows it by.
    pub model: &'a str,
    /// What the requests will take counts against it.
    pub claim: &'a Arc<Claim>,
}

pub struct Prepared {
    pub requests: Vec<Request>,
    pub answer: Answer,
    /// If the model may call tools.
    pub tool_syntax: Option<ToolSyntax>,
}

impl Preparer<'_> {
    pub fn prepare(&self, asked: ParsedRequest) -> Result<Prepared, ApiError> {
        let ParsedRequest { input, request, format, streams, .. } = asked;
        self.check_tokens("stop_token_ids", &request.stop_tokens)?;
        self.check_tokens("logit_bias", request.sampling.biases.keys())?;
        let parameter = format.as_ref().map_or("tools", |it| it.parameter);
        let mut format =
            AnswerFormat { content: format.map(|it| it.content), ..Default::default() };
        let (endpoint, prompts) = match input {
            Input::Chat(chat) => (Endpoint::Chat, vec![self.chat(chat, &mut format)?]),
            Input::Text { prompts, echoes } => {
                (Endpoint::Text, self.texts(prompts, echoes, &request)?)
            }
        };
        let constraint = self.constraint(&format, parameter, &request)?;
        let tokenizer = request.logprobs.map(|_| self.tokenizer("logprobs")).transpose()?.cloned();

        let (mut requests, mut choices) = (Vec::new(), Vec::new());
        for (tokens, origin) in prompts {
            let parser = constraint.as_ref().map_or(0, |_| PARSER_BYTES);
            self.claim.grow((choice_bytes(&request, tokens.len()) + parser) * request.samples)?;
            let mut request = request.clone();
            request.mask = constraint.clone().map(|it| mask(it, Arc::clone(self.claim)));
            (request.prompt, request.reasoning) = (tokens.into(), format.reasoning);
            choices.extend((0..request.samples).map(|_| Choice::new(origin.clone())));
            requests.push(request);
        }
        let envelope = Envelope::new(self.model, endpoint, streams);
        let answer =
            Answer::new(envelope, choices, request.samples, tokenizer, Arc::clone(self.claim));
        Ok(Prepared { requests, answer, tool_syntax: format.tools.map(|it| it.syntax) })
    }

    fn chat(&self, chat: Chat, format: &mut AnswerFormat) -> Result<(Vec<u32>, Origin), ApiError> {
        let Chat { messages, mut variables, tools, reasoning_effort } = chat;
        let refusal = |error| self.refusal("messages", error);
        let (tokenizer, template) =
            (self.tokenizer("messages")?, self.encoder.template().map_err(refusal)?);
        if let Some(tools) = tools {
            let (tools, described) = tools.for_template(template)?;
            format.tools = Some(tools);
            variables.insert("tools".into(), described);
        }
        if let Some(effort) = &reasoning_effort {
            set_effort(effort, template, &mut variables)?;
        }
        if variables.get("documents").is_some_and(|it| !is_nothing(it))
            && !template.mentions("documents")
        {
            return Err(refused(
                "documents",
                "the model's chat template has no place for documents",
            ));
        }
        let continues = variables.get("continue_final_message").is_some_and(|it| *it == true);
        let begun = messages.last().and_then(|it| it.content()).filter(|_| continues);
        let begun = begun.unwrap_or_default().to_owned();
        let messages =
            template.adapt_calls(messages, &mut variables).map_err(|it| refusal(it.into()))?;
        let tokens = self.encoder.encode(&Prompt::Chat(messages, variables)).map_err(refusal)?;

        format.reasoning = template.reasoning(tokenizer, &tokens, &begun);
        if reasoning_effort.is_some_and(|it| it == "none") {
            if format.reasoning.is_some_and(|it| it.has_begun) {
                let message = "the model's chat template cannot turn reasoning off";
                return Err(refused("reasoning_effort", message));
            }
            // Only a grammar can keep it from reasoning.
            let needs_call = format.tools.as_ref().is_some_and(|it| it.is_required);
            format.reasoning.take_if(|_| needs_call || format.content.is_some());
        }
        format.keeps_indent = !begun.is_empty()
            || matches!(format.content, Some(Content::Choice(_) | Content::Regex(_)));
        Ok((tokens, Origin::Chat(AnswerReader::new(format, tokenizer).into())))
    }

    fn texts(
        &self,
        prompts: Vec<Prompt>,
        echoes: bool,
        request: &Request,
    ) -> Result<Vec<(Vec<u32>, Origin)>, ApiError> {
        let per_token = request.prompt_logprobs.map_or(0, |count| (count + 1) * request.samples);
        let mut scored = 0;
        let prepare = |prompt: Prompt| {
            let refusal = |error| self.refusal("prompt", error);
            let tokens = self.encoder.encode(&prompt).map_err(refusal)?;
            scored += tokens.len() * per_token;
            if scored > MOST_PROMPT_LOGPROBS {
                let message =
                    format!("echo gives up to {MOST_PROMPT_LOGPROBS} logprobs in one request");
                return Err(ApiError::invalid("logprobs", message));
            }
            let text = match prompt {
                Prompt::Text(text) => text,
                _ if echoes || request.logprobs.is_some() => {
                    self.tokenizer("prompt")?.decode(&tokens).map_err(|it| refusal(it.into()))?
                }
                _ => String::new(),
            };
            let scored = match request.prompt_logprobs {
                Some(_) => logprobs::offsets(self.tokenizer("logprobs")?, &tokens, &text),
                None => Vec::new(),
            };
            let origin = Origin::Text {
                prompt_chars: text.chars().count(),
                echo: if echoes { text.into() } else { Arc::default() },
                scored: scored.into(),
            };
            Ok((tokens, origin))
        };
        prompts.into_iter().map(prepare).collect()
    }

    fn constraint(
        &self,
        format: &AnswerFormat,
        parameter: &str,
        request: &Request,
    ) -> Result<Option<Constraint>, ApiError> {
        if format.content.is_none() && format.tools.is_none() {
            return Ok(None);
        }
        let refusal = |error: TextError| {
            if let TextError::NoCompilerThread(_) = error {
                return ApiError::unavailable("out_of_memory", error.to_string());
            }
            let parameter =
                if matches!(error, TextError::BadTools(_)) { "tools" } else { parameter };
            ApiError::invalid(parameter, error.to_string()).with_code("invalid_schema")
        };
        self.claim.grow(format.constraint_bytes().map_err(refusal)?)?;
        let constraint = format.constraint(self.tokenizer(parameter)?).map_err(refusal)?;
        self.claim.grow(constraint.as_ref().map_or(0, Constraint::bytes))?;
        // A grammar decides where its text ends.
        let overrides =
            [("ignore_eos", request.ignores_eos), ("min_tokens", request.min_new_tokens > 0)];
        match overrides.into_iter().find(|&(_, is_set)| is_set && constraint.is_some()) {
            Some((name, _)) => {
                Err(unsupported(name, format_args!("{name} in a constrained answer")))
            }
            None => Ok(constraint),
        }
    }

    fn tokenizer(&self, parameter: &str) -> Result<&Arc<Tokenizer>, ApiError> {
        self.encoder.tokenizer().map_err(|error| self.refusal(parameter, error))
    }

    fn check_tokens<'a>(
        &self,
        parameter: &str,
        tokens: impl IntoIterator<Item = &'a u32>,
    ) -> Result<(), ApiError> {
        let bad = tokens.into_iter().find_map(|&it| self.encoder.check_token(it.into()).err());
        bad.map_or(Ok(()), |error| Err(self.refusal(parameter, error)))
    }

    fn refusal(&self, parameter: &str, bad: Error) -> ApiError {
        let bad = bad.with_name(self.model.into());
        let invalid = |parameter| ApiError::invalid(parameter, bad.to_string());
        let too_long = || invalid(parameter).with_code("context_length_exceeded");
        match &bad {
            Error::PromptTooLong { .. } | Error::PromptExceedsCache { .. } => too_long(),
            Error::Text(cause) => match &**cause {
                TextError::FarTooLong { .. } => too_long(),
                TextError::BadTemplateArgument { name, .. }
                    if ["continue_final_message", "documents"].contains(&&**name) =>
                {
                    invalid(name)
                }
                TextError::BadTemplateArgument { .. } => invalid("chat_template_kwargs"),
                // The fault may be the template's own.
                TextError::TemplateFailed { .. } => {
                    ApiError::new(StatusCode::BAD_REQUEST, "template_failed", bad.to_string())
                }
                _ => invalid(parameter),
            },
            _ => invalid(parameter),
        }
    }
}

/// An argument that the client gave itself comes first.
fn set_effort(
    effort: &str,
    template: &ChatTemplate,
    variables: &mut Variables,
) -> Result<(), ApiError> {
    let (takes_effort, takes_switch) =
        (template.mentions("reasoning_effort"), template.mentions("enable_thinking"));
    if takes_effort {
        variables.entry("reasoning_effort".into()).or_insert(effort.into());
    }
    if takes_switch {
        variables.entry("enable_thinking".into()).or_insert((effort != "none").into());
    }
    if effort != "none" && !takes_effort && !takes_switch {
        let message =
            "the model's chat template has no setting for reasoning, so only none is taken";
        return Err(refused("reasoning_effort", message));
    }
    Ok(())
}

/// What each choice copies of its request, and keeps of its prompt.
fn choice_bytes(request: &Request, prompt_len: usize) -> usize {
    let stops: usize = request.stop_texts.iter().map(String::len).sum();
    let scored = request.prompt_logprobs.map_or(0, |count| 2 * logprob_bytes(count));
    CHOICE_BYTES + stops + request.sampling.biases.len() * 48 + prompt_len * (16 + scored)
}

/// Gives each sample a constraint of its own.
fn mask(fresh: Constraint, claim: Arc<Claim>) -> LogitsMask {
    let samples = Mutex::new(BTreeMap::new());
    Arc::new(move |sample, tokens, logits| {
        let mut samples = samples.lock().unwrap_or_else(PoisonError::into_inner);
        let growth =
            samples.entry(sample).or_insert_with(|| fresh.clone()).apply(tokens, logits)?;
        Ok(claim.grow(growth)?)
    })
}
