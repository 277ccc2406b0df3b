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
use std::time::Duration;

use aotload_text::ToolSyntax;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response, Sse, sse};
use axum::routing::post;
use axum::{Extension, Router};
pub use fields::IgnoredFields;
use futures_util::{Stream, StreamExt, TryFutureExt, TryStreamExt, stream};
use prepare::{Prepared, Preparer};
use request::ParsedRequest;
use response::Answer;
use tokio::time::timeout;

use crate::claim::Claim;
use crate::error::ApiError;
use crate::worker::events::Events;
use crate::{Server, body, off_thread};

/// The most that JSON grows by when it is parsed into values, as a list of digits does.
const JSON_GROWTH: usize = 32;
/// A stream's status waits so long for its model, and then for its first token, so that most
/// errors can have their own. Any longer, and a proxy might give up.
const LOAD_PATIENCE: Duration = Duration::from_secs(4);
const QUEUE_PATIENCE: Duration = Duration::from_secs(1);
const KEEP_ALIVE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Endpoint {
    Chat,
    Text,
}

pub fn routes() -> Router<Arc<Server>> {
    let route = |endpoint| post(move |server, claim, body| complete(server, claim, body, endpoint));
    Router::new()
        .route("/v1/chat/completions", route(Endpoint::Chat))
        .route("/v1/completions", route(Endpoint::Text))
}

/// When the client leaves, this or its stream is dropped, which cancels the request.
async fn complete(
    State(server): State<Arc<Server>>,
    Extension(claim): Extension<Arc<Claim>>,
    body: Body,
    endpoint: Endpoint,
) -> Result<Response, ApiError> {
    let (limit, patience) = (server.settings.body_limit, server.settings.read_timeout);
    let body = body::read(body, &claim, limit, patience).await?;
    claim.grow_patiently(body.len() * (JSON_GROWTH - 1)).await?;
    let (shared, body_bytes) = (Arc::clone(&server), body.len() * JSON_GROWTH);
    let asked = off_thread(move || request::parse(endpoint, &body, &shared)).await??;

    let streams = asked.streams;
    let mut starting = Box::pin(Running::start(server, asked, claim, body_bytes));
    let running = match streams {
        false => starting.await?,
        true => match timeout(LOAD_PATIENCE, &mut starting).await {
            Ok(running) => running?,
            Err(_) => {
                return stream_of(starting.map_ok(Running::chunks).try_flatten_stream()).await;
            }
        },
    };
    let syntax = running.tool_syntax.map(|it| [("aotload-tool-syntax", it.to_string())]);
    let response = if streams { stream_of(running.chunks()).await } else { running.whole().await };
    Ok((syntax, response?).into_response())
}

/// A request that its model has.
struct Running {
    answer: Answer,
    events: Events,
    streams_usage: bool,
    /// If the model may call tools.
    tool_syntax: Option<ToolSyntax>,
}

impl Running {
    /// `claim` has `body_bytes` for what was asked, until that has become tokens.
    async fn start(
        server: Arc<Server>,
        asked: ParsedRequest,
        claim: Arc<Claim>,
        body_bytes: usize,
    ) -> Result<Self, ApiError> {
        let streams_usage = asked.streams_usage;
        let lease = server.language_model(asked.model.as_deref()).await?;
        let (encoder, model, own) =
            (lease.encoder().clone(), lease.name().to_owned(), Arc::clone(&claim));
        let prepare =
            move || Preparer { encoder: &encoder, model: &model, claim: &own }.prepare(asked);
        let Prepared { requests, answer, tool_syntax } = off_thread(prepare).await??;
        claim.shrink(body_bytes);
        let events = lease.submit(requests, claim)?;
        Ok(Self { answer, events, streams_usage, tool_syntax })
    }

    /// Takes one event, and gives the index of a choice that has something to send.
    async fn advance(&mut self) -> Result<Option<usize>, ApiError> {
        let event = self.events.next().await;
        self.answer.take(event.ok_or_else(|| ApiError::internal("the model has gone"))?)
    }

    async fn whole(mut self) -> Result<Response, ApiError> {
        while !self.answer.has_ended() {
            self.advance().await?;
        }
        let whole = off_thread(move || self.answer.whole()).await??;
        Ok(([(header::CONTENT_TYPE, "application/json")], whole).into_response())
    }

    /// The chunks that each event brings.
    fn chunks(self) -> impl Stream<Item = Result<Vec<String>, ApiError>> {
        stream::try_unfold(self, |mut this| async move {
            if this.answer.has_ended() {
                return Ok(None);
            }
            let index = this.advance().await?;
            let has_usage = this.streams_usage && this.answer.has_ended();
            Ok(Some((this.answer.chunks(index, has_usage)?, this)))
        })
    }
}

async fn stream_of(
    batches: impl Stream<Item = Result<Vec<String>, ApiError>> + Send + 'static,
) -> Result<Response, ApiError> {
    let (mut batches, data) = (batches.boxed(), |text| sse::Event::default().data(text));
    let first = match timeout(QUEUE_PATIENCE, batches.try_next()).await {
        Ok(first) => first?.into_iter().flatten().map(data).collect(),
        Err(_) => vec![sse::Event::default().comment("queued")],
    };
    let rest = batches.map(|batch| batch.unwrap_or_else(|error| vec![error.body().to_string()]));
    let rest = rest.flat_map(stream::iter).chain(stream::iter(["[DONE]".into()])).map(data);
    let events = stream::iter(first).chain(rest).map(Ok::<_, Infallible>);
    Ok(Sse::new(events).keep_alive(sse::KeepAlive::new().interval(KEEP_ALIVE)).into_response())
}

fn random_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(()))
}
