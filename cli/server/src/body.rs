//! Reads a request's body, within a size, a time and the memory that all bodies share.

use std::error::Error as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use aotload::ByteSize;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;

use crate::error::ApiError;

/// The memory for the bodies of all requests and responses, and for what they are parsed into.
pub struct BodyMemory {
    pub capacity: u64,
    pub taken: AtomicU64,
}

/// One request's part of it, which goes back when this is dropped. It never waits, since requests
/// that each held a part could then wait for each other.
pub struct Claim {
    memory: Arc<BodyMemory>,
    bytes: AtomicU64,
}

impl Claim {
    pub fn new(memory: &Arc<BodyMemory>) -> Arc<Self> {
        Arc::new(Self { memory: Arc::clone(memory), bytes: 0.into() })
    }

    pub fn grow(&self, bytes: usize) -> Result<(), ApiError> {
        let (BodyMemory { capacity, taken }, bytes) = (&*self.memory, bytes as u64);
        let within = |taken: u64| taken.checked_add(bytes).filter(|it| it <= capacity);
        if within(self.bytes.load(Relaxed)).is_none() {
            let capacity = ByteSize(*capacity);
            return Err(too_large(format!(
                "this request needs more than the {capacity} that there is for all bodies"
            )));
        }
        taken.fetch_update(Relaxed, Relaxed, within).map_err(|_| {
            let message = "other requests hold the memory for bodies";
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })?;
        self.bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    /// Claims `growth` bytes for each that arrives. So a length that is only announced takes nothing.
    pub fn meter(self: &Arc<Self>, body: Body, growth: usize) -> Body {
        let claim = Arc::clone(self);
        Body::from_stream(body.into_data_stream().map(move |chunk| {
            let chunk = chunk.map_err(|error| invalid(&error))?;
            claim.grow(chunk.len() * growth).map(|()| chunk)
        }))
    }

    /// A response's body that keeps its share of the claim until the client has taken it.
    pub fn send(self: Arc<Self>, bytes: Vec<u8>) -> Body {
        let kept = (bytes.len() as u64).min(self.bytes.load(Relaxed));
        self.memory.taken.fetch_sub(self.bytes.swap(kept, Relaxed) - kept, Relaxed);
        Bytes::from_owner(Claimed { bytes, _claim: self }).into()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.memory.taken.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}

struct Claimed {
    bytes: Vec<u8>,
    _claim: Arc<Claim>,
}

impl AsRef<[u8]> for Claimed {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Refuses a body by the length that it announces, before any of it is read.
pub fn check_announced(body: &Body, limit: usize) -> Result<(), ApiError> {
    if body.size_hint().lower() > limit as u64 { Err(over(limit)) } else { Ok(()) }
}

pub async fn read(body: Body, limit: usize, timeout: Duration) -> Result<Vec<u8>, ApiError> {
    let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long");
    tokio::time::timeout(timeout, collect(body, limit)).await.map_err(late)?
}

async fn collect(body: Body, limit: usize) -> Result<Vec<u8>, ApiError> {
    let (mut bytes, mut chunks) = (Vec::new(), body.into_data_stream());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| {
            let mut causes = std::iter::successors(error.source(), |&it| it.source());
            causes.find_map(|it| it.downcast_ref().cloned()).unwrap_or_else(|| invalid(&error))
        })?;
        if chunk.len() > limit - bytes.len() {
            return Err(over(limit));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

fn invalid(error: &axum::Error) -> ApiError {
    ApiError::new(
        StatusCode::BAD_REQUEST,
        "invalid_body",
        format!("the body cannot be read: {error}"),
    )
}

fn over(limit: usize) -> ApiError {
    too_large(format!("the body has over {limit} bytes"))
}

fn too_large(message: String) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
}
