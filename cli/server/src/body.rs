//! Reads a request's body, within a size, a time and the memory that all bodies share.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;

use crate::claim::Claim;
use crate::error::ApiError;

/// Refuses a body by the length that it announces, before any of it is read.
pub fn check_announced(body: &Body, limit: usize) -> Result<(), ApiError> {
    if body.size_hint().lower() > limit as u64 { Err(over(limit)) } else { Ok(()) }
}

/// Claims each byte as it arrives, so a length that is only announced takes nothing.
pub async fn read(
    body: Body,
    claim: &Claim,
    limit: usize,
    timeout: Duration,
) -> Result<Vec<u8>, ApiError> {
    tokio::time::timeout(timeout, collect(body, claim, limit)).await.map_err(|_| late())?
}

async fn collect(body: Body, claim: &Claim, limit: usize) -> Result<Vec<u8>, ApiError> {
    let (mut bytes, mut chunks) = (Vec::new(), body.into_data_stream());
    loop {
        let chunk = tokio::select! {
            chunk = chunks.next() => chunk,
            () = claim.memory.eviction() => return Err(late()),
        };
        let Some(chunk) = chunk.transpose().map_err(|it| invalid(&it))? else { return Ok(bytes) };
        if chunk.len() > limit - bytes.len() {
            return Err(over(limit));
        }
        claim.grow_patiently(chunk.len()).await?;
        bytes.extend_from_slice(&chunk);
    }
}

fn late() -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long")
}

pub fn invalid(error: &dyn std::error::Error) -> ApiError {
    ApiError::new(
        StatusCode::BAD_REQUEST,
        "invalid_body",
        format!("the body cannot be read: {error}"),
    )
}

pub fn over(limit: usize) -> ApiError {
    let message = format!("the body has over {limit} bytes");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
}
