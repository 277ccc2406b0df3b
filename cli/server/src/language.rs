//! What a handler sees of a language model.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use aotload_engine::{Completion, Encoder, Error, Logprob, Piece, Request};
use futures_util::Stream;
use tokio::sync::mpsc::{self, UnboundedReceiver};

use crate::Server;
use crate::claim::Claim;
use crate::error::ApiError;
use crate::models::{self, Demand, Lease};
use crate::worker::language::Job;
use crate::worker::{Interface, Queue};

impl Server {
    /// The model of that name, once it is loaded. With one model, the name is not checked.
    pub async fn language_model(&self, name: Option<&str>) -> Result<LanguageLease, ApiError> {
        let model = match name {
            _ if self.models.entries.len() == 1 => 0,
            Some(name) => self.models.find(name)?,
            None => self.only_language_model()?,
        };
        let lease = self
            .models
            .lease(model, Demand { is_language: Some(true), ..Demand::default() })
            .await?;
        match &lease.loaded().interface {
            Interface::Language { encoder, queue } => {
                Ok(LanguageLease { encoder: encoder.clone(), queue: Arc::clone(queue), lease })
            }
            Interface::Tensors { .. } => Err(models::wrong_kind(lease.name(), false)),
        }
    }

    fn only_language_model(&self) -> Result<usize, ApiError> {
        let entries = &self.models.entries;
        // One that cannot be read may be the one that was meant.
        let may_be_one =
            |at: &usize| !entries[*at].latest().profile().is_ok_and(|it| it.context.is_none());
        match Vec::from_iter((0..entries.len()).filter(may_be_one))[..] {
            [only] => Ok(only),
            _ => Err(ApiError::invalid("model", format!("give a model; {}", self.models.listed()))),
        }
    }
}

/// Keeps a language model loaded. A submitted request does that itself, so drop the lease then:
/// a slow reader must not keep the model from making room for another.
#[derive(Clone)]
pub struct LanguageLease {
    encoder: Encoder,
    queue: Arc<Queue<Job>>,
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
        self.queue.push(Job {
            requests,
            events,
            claim: Arc::clone(&claim),
            lease: self.lease.clone(),
        })?;
        Ok(Events { receiver, claim })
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

/// What a logprob takes in a list that may have doubled, with so many alternatives.
pub fn logprob_bytes(alternatives: usize) -> usize {
    2 * size_of::<Logprob>() + 48 + alternatives * size_of::<(u32, f32)>()
}

/// What a piece takes until its request ends: in the engine, and again in the answer.
pub fn kept_bytes(piece: &Piece) -> usize {
    let logprob = piece.logprob.as_ref().map_or(0, |it| logprob_bytes(it.top.len()));
    2 * (2 * (size_of::<u32>() + piece.text.len()) + logprob)
}

/// What it takes beyond that, until it is read.
pub fn unread_bytes(piece: &Piece) -> usize {
    size_of::<Event>() + 32 + piece.text.len()
}

/// It ends after the last sample's last event. Dropping it cancels the requests.
pub struct Events {
    receiver: UnboundedReceiver<Event>,
    claim: Arc<Claim>,
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Event>> {
        let event = ready!(self.receiver.poll_recv(task));
        if let Some(Event::Piece { piece, .. }) = &event {
            self.claim.shrink(unread_bytes(piece));
        }
        Poll::Ready(event)
    }
}
