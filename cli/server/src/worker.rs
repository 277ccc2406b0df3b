//! The thread that owns the model.

use std::panic::{self, AssertUnwindSafe};

use aotload::ErrorKind;
use aotload_engine::{Error, Generated, LanguageModel, Request, Reuse, Sampler};
use aotload_text::{ChatTemplate, Tokenizer};

use super::Server;
use super::error::ApiError;
use super::queue::{Event, Job};
use super::request::Prompt;

pub struct Worker {
    pub model: LanguageModel,
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
}

impl Worker {
    pub(super) fn answer_all(&mut self, server: &Server) {
        while let Some(job) = server.queue.take() {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.answer(server, &job)));
            let outcome =
                outcome.unwrap_or_else(|_| Err(ApiError::internal("an internal check failed")));
            server.metrics.record(&self.model, outcome.as_ref().ok());
            // Before the client hears of it, so that its next request finds room.
            server.queue.finish();
            drop(job.events.send(Event::Ended(outcome)));
        }
    }

    fn answer(
        &mut self,
        server: &Server,
        Job { completion, events }: &Job,
    ) -> Result<Generated, ApiError> {
        server.check_health()?;
        let prompt = self.tokens_of(&completion.prompt)?;
        for &token in completion.sampling.biases.keys() {
            self.model.check_token(token.into()).map_err(|bad| self.refusal("logit_bias", bad))?;
        }
        let request = Request {
            tokenizer: Some(&self.tokenizer),
            ignores_eos: completion.ignores_eos,
            stop_texts: &completion.stop_texts,
            // So that no answer depends on the requests before it.
            reuse: Reuse::Exact,
            is_cancelled: &|| events.is_closed(),
            ..Request::new(&prompt, completion.max_new_tokens)
        };
        let mut sampler = Sampler::new(&completion.sampling);
        let generated =
            aotload_engine::generate(&mut self.model, &request, &mut sampler, |piece| {
                if completion.streams {
                    drop(events.send(Event::Text(piece.into())));
                }
                Ok(())
            });
        generated.map_err(|error: Error| {
            let message = error.to_string();
            log::error!("{message}");
            match error.model_failure() {
                Some(ErrorKind::OutOfMemory { .. }) => {
                    ApiError::unavailable("out_of_memory", message)
                }
                Some(ErrorKind::GpuPoisoned(_) | ErrorKind::FileChanged) => {
                    ApiError::unavailable("model_failed", server.failure.get_or_init(|| message))
                }
                _ => ApiError::internal(message),
            }
        })
    }

    fn tokens_of(&self, prompt: &Prompt) -> Result<Vec<u32>, ApiError> {
        let parameter = if matches!(prompt, Prompt::Messages(..)) { "messages" } else { "prompt" };
        let invalid = |error: aotload_text::Error| match (
            ApiError::invalid(parameter, error.to_string()),
            error,
        ) {
            (refusal, aotload_text::Error::FarTooLong { .. }) => {
                refusal.with_code("context_length_exceeded")
            }
            (refusal, _) => refusal,
        };
        let context = self.model.context();
        let tokens = match (prompt, &self.template) {
            (Prompt::Tokens(tokens), _) => Ok(tokens.clone()),
            (Prompt::Text(text), _) => self
                .tokenizer
                .check_length(text, context)
                .and_then(|()| self.tokenizer.encode(text)),
            (Prompt::Messages(messages, extra), Some(template)) => {
                template.encode(&self.tokenizer, messages, extra, context)
            }
            (Prompt::Messages(..), None) => Err(aotload_text::Error::NoTemplate),
        };
        let tokens = Vec::from_iter(tokens.map_err(invalid)?.into_iter().map(i64::from));
        self.model.check_prompt(&tokens).map_err(|bad| self.refusal(parameter, bad))
    }

    fn refusal(&self, parameter: &str, bad: Error) -> ApiError {
        let bad = bad.with_name(self.model.name());
        let error = ApiError::invalid(parameter, bad.to_string());
        match bad {
            Error::PromptTooLong { .. } => error.with_code("context_length_exceeded"),
            _ => error,
        }
    }
}
