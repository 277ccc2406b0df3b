//! What a handler sees of a language model.

use std::sync::Arc;

use aotload_engine::{Encoder, Request};
use tokio::sync::mpsc;

use crate::Server;
use crate::claim::Claim;
use crate::error::ApiError;
use crate::kind::Kind;
use crate::models::{Lease, ModelRequest};
use crate::worker::events::Events;
use crate::worker::language::Submission;
use crate::worker::{Interface, Queue};

impl Server {
    /// The model of that name, once it is loaded.
    pub async fn language_model(&self, name: Option<&str>) -> Result<LanguageLease, ApiError> {
        let wanted = ModelRequest { kind: Some(Kind::Generate), ..ModelRequest::default() };
        let lease = self.models.lease(self.models.choose(name, Kind::Generate)?, wanted).await?;
        match &lease.loaded().worker.interface {
            Interface::Language { encoder, queue } => {
                Ok(LanguageLease { encoder: encoder.clone(), queue: Arc::clone(queue), lease })
            }
            _ => Err(ApiError::panicked()),
        }
    }
}

/// Keeps a language model loaded. A submitted request does that itself, so drop the lease then:
/// a slow reader must not keep the model from making room for another.
#[derive(Clone)]
pub struct LanguageLease {
    encoder: Encoder,
    queue: Arc<Queue<Submission>>,
    lease: Lease,
}

impl LanguageLease {
    /// What clients know the model by.
    pub fn name(&self) -> &str {
        self.lease.name()
    }

    /// For the tokenizer, the chat template and the context. Use it through [`crate::off_thread`].
    pub fn encoder(&self) -> &Encoder {
        &self.encoder
    }

    /// Queues the requests of one client, whose prompts should be tokens already.
    pub fn submit(&self, requests: Vec<Request>, claim: Arc<Claim>) -> Result<Events, ApiError> {
        let (events, receiver) = mpsc::unbounded_channel();
        self.queue.push(Submission {
            requests,
            events,
            claim: Arc::clone(&claim),
            hold: self.lease.hold(),
        })?;
        Ok(Events { receiver, claim })
    }
}
