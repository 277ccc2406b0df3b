//! The thread that owns the model.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};

use aotload::ErrorKind;
use aotload_engine::{self as engine, Engine, Error, Prompt, Request, RequestId};
use aotload_text::Error as TextError;

use super::Server;
use super::error::ApiError;
use super::queue::{Event, Job};
use super::request::Completion;

pub(super) struct Worker<'a> {
    engine: Engine,
    server: &'a Server,
    running: BTreeMap<RequestId, Job>,
}

fn without_panic<T>(work: impl FnOnce() -> T) -> Result<T, ApiError> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|_| internal_failure())
}

fn internal_failure() -> ApiError {
    ApiError::internal("an internal check failed")
}

impl<'a> Worker<'a> {
    pub fn new(engine: Engine, server: &'a Server) -> Self {
        Self { engine, server, running: BTreeMap::new() }
    }

    pub fn answer_all(&mut self) {
        while let Some(jobs) = self.server.queue.take() {
            for job in jobs {
                match without_panic(|| self.start(&job.completion)).flatten() {
                    Ok(request) => _ = self.running.insert(request, job),
                    Err(refusal) => self.end(&job, Err(refusal)),
                }
            }
            let abandoned = self.running.iter().filter(|(_, job)| job.events.is_closed());
            abandoned.for_each(|(&request, _)| self.engine.cancel(request));
            let Ok(events) = without_panic(|| self.engine.step()) else {
                for (request, job) in std::mem::take(&mut self.running) {
                    self.engine.cancel(request);
                    self.end(&job, Err(internal_failure()));
                }
                continue;
            };
            events.into_iter().for_each(|event| self.pass_on(event));
        }
    }

    fn start(&mut self, completion: &Completion) -> Result<RequestId, ApiError> {
        self.server.check_health()?;
        let parameter =
            if matches!(completion.prompt, Prompt::Chat(..)) { "messages" } else { "prompt" };
        let prompt =
            self.engine.encode(&completion.prompt).map_err(|bad| self.refusal(parameter, bad))?;
        let mut request = Request::new(prompt);
        (request.max_new_tokens, request.ignores_eos) =
            (completion.max_new_tokens, completion.ignores_eos);
        (request.sampling, request.stop_texts) =
            (completion.sampling.clone(), completion.stop_texts.clone());
        // All else has been checked.
        self.engine.add(request).map_err(|bad| self.refusal("logit_bias", bad))
    }

    fn pass_on(&mut self, event: engine::Event) {
        match event {
            engine::Event::Piece { request, piece, .. } if !piece.text.is_empty() => {
                if let Some(job) = self.running.get(&request).filter(|it| it.completion.streams) {
                    drop(job.events.send(Event::Text(piece.text)));
                }
            }
            engine::Event::Ended { request, outcome, .. } => {
                if let Some(job) = self.running.remove(&request) {
                    self.end(&job, outcome.map_err(|error| self.failure(&error)));
                }
            }
            _ => {}
        }
    }

    fn end(&self, job: &Job, outcome: Result<engine::Completion, ApiError>) {
        self.server.metrics.record(self.engine.model(), outcome.as_ref().ok());
        // Before the client hears of it, so that its next request finds room.
        self.server.queue.finish();
        drop(job.events.send(Event::Ended(outcome)));
    }

    fn failure(&self, error: &Error) -> ApiError {
        let message = error.to_string();
        log::error!("{message}");
        match error.model_failure() {
            Some(ErrorKind::OutOfMemory { .. }) => ApiError::unavailable("out_of_memory", message),
            Some(ErrorKind::GpuPoisoned(_) | ErrorKind::FileChanged) => {
                ApiError::unavailable("model_failed", self.server.failure.get_or_init(|| message))
            }
            _ => ApiError::internal(message),
        }
    }

    fn refusal(&self, parameter: &str, bad: Error) -> ApiError {
        let bad = bad.with_name(self.engine.name());
        let invalid = |parameter| ApiError::invalid(parameter, bad.to_string());
        let too_long = || invalid(parameter).with_code("context_length_exceeded");
        match &bad {
            Error::PromptTooLong { .. } | Error::PromptExceedsCache { .. } => too_long(),
            Error::Text(cause) => match **cause {
                TextError::FarTooLong { .. } => too_long(),
                TextError::BadTemplateArgument { .. } => invalid("chat_template_kwargs"),
                // The fault may be the template's own.
                TextError::TemplateFailed { .. } => ApiError::new(
                    axum::http::StatusCode::BAD_REQUEST,
                    "template_failed",
                    bad.to_string(),
                ),
                _ => invalid(parameter),
            },
            _ => invalid(parameter),
        }
    }
}
