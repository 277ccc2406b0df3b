//! OpenAI's completions and chat completions.

mod choice;
mod fields;
mod format;
mod lacking;
mod logprobs;
mod messages;
mod prepare;
mod request;
mod response;
mod tools;

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response, Sse, sse};
use axum::routing::post;
use futures_util::{StreamExt, stream};
use prepare::{Prepared, Preparer};
use response::Answer;

use crate::error::ApiError;
use crate::language::Events;
use crate::{Server, body, off_thread};

#[derive(Clone, Copy, PartialEq)]
enum Endpoint {
    Chat,
    Text,
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v1/chat/completions", post(|server, body| complete(server, body, Endpoint::Chat)))
        .route("/v1/completions", post(|server, body| complete(server, body, Endpoint::Text)))
}

/// When the client leaves, this or its stream is dropped, which cancels the request.
async fn complete(
    State(server): State<Arc<Server>>,
    body: Body,
    endpoint: Endpoint,
) -> Result<Response, ApiError> {
    let body = body::read(body, server.settings.body_limit, server.settings.read_timeout).await?;
    let shared = Arc::clone(&server);
    let asked = off_thread(move || request::parse(endpoint, &body, &shared.settings)).await??;
    let (streams, streams_usage) = (asked.streams, asked.streams_usage);

    let lease = server.language_model(asked.model.as_deref()).await?;
    let (encoder, model) = (lease.encoder().clone(), lease.name().to_owned());
    let prepare = move || Preparer { encoder: &encoder, model: &model }.prepare(asked);
    let Prepared { requests, answer, tool_syntax } = off_thread(prepare).await??;
    let events = lease.submit(requests)?;
    drop(lease);

    let response = match streams {
        true => stream_of(answer, events, streams_usage).await?,
        false => whole_of(answer, events).await?,
    };
    Ok((tool_syntax.map(|it| [("aotload-tool-syntax", it.to_string())]), response).into_response())
}

async fn whole_of(mut answer: Answer, mut events: Events) -> Result<Response, ApiError> {
    while !answer.has_ended() {
        advance(&mut answer, &mut events).await?;
    }
    let whole = off_thread(move || answer.whole()).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], whole).into_response())
}

/// Takes one event, and gives the index of a choice that has something to send.
async fn advance(answer: &mut Answer, events: &mut Events) -> Result<Option<usize>, ApiError> {
    answer.take(events.next().await.ok_or_else(|| ApiError::internal("the model has gone"))?)
}

async fn stream_of(
    mut answer: Answer,
    mut events: Events,
    streams_usage: bool,
) -> Result<Response, ApiError> {
    // The status waits for the first event, so that most errors can still have their own.
    let first = Ok(advance(&mut answer, &mut events).await?);
    let batches = stream::unfold(Some((answer, events, Some(first))), move |state| async move {
        let (mut answer, mut events, first) = state?;
        let news = match first {
            Some(first) => first,
            None => advance(&mut answer, &mut events).await,
        };
        let mut chunks = match news {
            Ok(index) => index.map(|index| answer.chunks(index)).unwrap_or_default(),
            Err(error) => return Some((vec![error.body().to_string(), "[DONE]".into()], None)),
        };
        if !answer.has_ended() {
            return Some((chunks, Some((answer, events, None))));
        }
        chunks.extend(streams_usage.then(|| answer.usage_chunk()));
        chunks.push("[DONE]".into());
        Some((chunks, None))
    });
    let event = |data| Ok::<_, Infallible>(sse::Event::default().data(data));
    Ok(Sse::new(batches.flat_map(stream::iter).map(event)).into_response())
}

fn random_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(()))
}
