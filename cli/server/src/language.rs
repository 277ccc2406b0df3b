//! What a handler sees of a language model.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use aotload_engine::{Completion, Encoder, Error, Piece, Request};
use futures_util::Stream;
use tokio::sync::mpsc::{self, UnboundedReceiver};

use crate::Server;
use crate::error::ApiError;
use crate::queue::Job;

/// Keeps a language model loaded. A submitted request does that itself, so drop the lease then:
/// a slow reader must not keep the model from making room for another.
#[derive(Clone)]
pub struct LanguageLease(pub(crate) Arc<Server>);

impl LanguageLease {
    /// What clients know the model by.
    pub fn name(&self) -> &str {
        &self.0.model_name
    }

    /// For the tokenizer, the chat template and the context. Use it through [`crate::off_thread`].
    pub fn encoder(&self) -> &Encoder {
        &self.0.encoder
    }

    /// Queues the requests of one client, whose prompts should be tokens already.
    pub fn submit(&self, requests: Vec<Request>) -> Result<Events, ApiError> {
        let (events, receiver) = mpsc::unbounded_channel();
        self.0.queue.push(Job { requests, events })?;
        Ok(Events(receiver))
    }
}

/// `request` is an index into the requests that were submitted.
pub enum Event {
    Piece {
        request: usize,
        sample: usize,
        piece: Piece,
    },
    /// Each sample's last event.
    Ended {
        request: usize,
        sample: usize,
        outcome: Result<Completion, ApiError>,
    },
    /// The engine does not take this request, so none of them runs. It is the only event.
    Refused {
        request: usize,
        error: Error,
    },
}

/// It ends after the last sample's last event. Dropping it cancels the requests.
pub struct Events(UnboundedReceiver<Event>);

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_recv(task)
    }
}
