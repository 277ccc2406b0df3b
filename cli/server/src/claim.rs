//! The memory that all requests share: for their bodies, their grammars and their answers.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aotload::ByteSize;
use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::error::ApiError;
use crate::lock;

/// A client that sends or reads nothing for so long loses its memory to one that needs it.
const STALL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(50);
/// Memory is claimed in blocks, so that a short answer asks for none once it has begun.
const BLOCK_BYTES: u64 = 32 << 10;

pub struct RequestMemory {
    pub capacity: u64,
    pub taken: AtomicU64,
    shortage: Notify,
}

impl RequestMemory {
    pub fn new(capacity: u64) -> Arc<Self> {
        Arc::new(Self { capacity, taken: 0.into(), shortage: Notify::new() })
    }

    /// To be raced with a wait for a client. It ends when that client must give way.
    pub async fn eviction(&self) {
        sleep(STALL).await;
        self.shortage.notified().await;
    }
}

/// One request's part of it, which goes back when this is dropped.
pub struct Claim {
    pub memory: Arc<RequestMemory>,
    bytes: Mutex<u64>,
}

impl Claim {
    pub fn new(memory: &Arc<RequestMemory>) -> Arc<Self> {
        Arc::new(Self { memory: Arc::clone(memory), bytes: Mutex::default() })
    }

    /// A large claim leaves room for the small ones.
    pub fn grow(&self, bytes: usize) -> Result<(), ApiError> {
        let capacity = self.memory.capacity;
        self.grow_within(bytes, |own| if own > capacity / 32 { capacity / 8 * 7 } else { capacity })
    }

    /// For a body. Waits until stalled clients have given way. It waits no longer, since requests that each
    /// held a part could wait for each other.
    pub async fn grow_patiently(&self, bytes: usize) -> Result<(), ApiError> {
        let started = Instant::now();
        loop {
            match self.grow_within(bytes, |_| self.memory.capacity) {
                Err(error) if error.is_busy() && started.elapsed() < 2 * STALL => {
                    sleep(RETRY).await
                }
                outcome => return outcome,
            }
        }
    }

    /// `limit` gives the most that all may hold, from what this one would.
    fn grow_within(&self, bytes: usize, limit: impl Fn(u64) -> u64) -> Result<(), ApiError> {
        let mut own = lock(&self.bytes);
        let grown = own.saturating_add(bytes as u64);
        let limit = limit(grown);
        if grown > limit {
            let limit = ByteSize(limit);
            let message = format!(
                "this request needs more than the {limit} that --memory leaves for requests"
            );
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message));
        }
        let more = self.in_blocks(grown) - self.in_blocks(*own);
        let within = |taken: u64| Some(taken + more).filter(|&it| more == 0 || it <= limit);
        if self.memory.taken.fetch_update(Relaxed, Relaxed, within).is_err() {
            self.memory.shortage.notify_waiters();
            let message = "other requests hold the memory for requests";
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message));
        }
        *own = grown;
        Ok(())
    }

    pub fn shrink(&self, bytes: usize) {
        let mut own = lock(&self.bytes);
        let left = own.saturating_sub(bytes as u64);
        self.memory.taken.fetch_sub(self.in_blocks(*own) - self.in_blocks(left), Relaxed);
        *own = left;
    }

    fn in_blocks(&self, bytes: u64) -> u64 {
        bytes.next_multiple_of(BLOCK_BYTES).min(self.memory.capacity)
    }

    /// A response's body, which is all that the claim keeps until the client has taken it.
    pub fn send(self: Arc<Self>, bytes: Vec<u8>) -> Body {
        let own = *lock(&self.bytes) as usize;
        self.shrink(own.saturating_sub(bytes.len()));
        Bytes::from_owner(Claimed { bytes, _claim: self }).into()
    }

    /// As JSON, for which the claim grows by the text's length before each part is written.
    pub fn write_json(&self, value: &impl serde::Serialize) -> Result<Vec<u8>, ApiError> {
        let mut writer = ClaimedWriter { claim: self, bytes: Vec::new(), room: 0, refusal: None };
        let outcome = serde_json::to_writer(&mut writer, value);
        self.shrink(writer.room);
        outcome
            .map_err(|it| writer.refusal.unwrap_or_else(|| ApiError::internal(it.to_string())))?;
        Ok(writer.bytes)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.shrink(usize::MAX);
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

struct ClaimedWriter<'a> {
    claim: &'a Claim,
    bytes: Vec<u8>,
    /// What it has claimed and not written yet.
    room: usize,
    refusal: Option<ApiError>,
}

impl io::Write for ClaimedWriter<'_> {
    fn write(&mut self, part: &[u8]) -> io::Result<usize> {
        if part.len() > self.room {
            let more = part.len().max(1024);
            self.refusal = self.claim.grow(more).err();
            self.refusal.as_ref().map_or(Ok(()), |_| Err(io::ErrorKind::OutOfMemory))?;
            self.room += more;
        }
        self.room -= part.len();
        self.bytes.write(part)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
