//! What a language model's thread sends to a request's handler.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use aotload_engine::{Completion, Error, Logprob, Piece};
use futures_util::Stream;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::claim::Claim;
use crate::error::ApiError;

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
    pub receiver: UnboundedReceiver<Event>,
    pub claim: Arc<Claim>,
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
