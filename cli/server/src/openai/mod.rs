//! OpenAI's routes.

mod choice;
mod fields;
mod format;
mod lacking;
mod logprobs;
mod messages;
mod prepare;
mod request;
mod response;
mod responses;
mod texts;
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
use fields::Fields;
pub use fields::IgnoredFields;
use futures_util::stream::BoxStream;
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
        .route("/v1/responses", post(responses::respond))
        .route("/v1/embeddings", post(texts::embed))
        .route("/v1/rerank", post(texts::rerank))
}

/// Also gives what the parsed body has claimed.
async fn read_body<T: Send + 'static>(
    server: &Arc<Server>,
    claim: &Claim,
    body: Body,
    parse: impl FnOnce(&mut Fields, &Server) -> Result<T, ApiError> + Send + 'static,
) -> Result<(T, usize), ApiError> {
    let (limit, patience) = (server.settings.body_limit, server.settings.read_timeout);
    let body = body::read(body, claim, limit, patience).await?;
    claim.grow_patiently(body.len() * (JSON_GROWTH - 1)).await?;
    let (server, claimed) = (Arc::clone(server), body.len() * JSON_GROWTH);
    let parse = move || {
        let mut fields = Fields::parse(&body)?;
        parse(&mut fields, &server).inspect(|_| server.ignored_fields.note(&fields))
    };
    Ok((off_thread(parse).await??, claimed))
}

fn json_response(body: Body) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

/// When the client leaves, this or its stream is dropped, which cancels the request.
async fn complete(
    State(server): State<Arc<Server>>,
    Extension(claim): Extension<Arc<Claim>>,
    body: Body,
    endpoint: Endpoint,
) -> Result<Response, ApiError> {
    let parse = move |fields: &mut Fields, server: &Server| {
        request::parse(endpoint, fields, &server.settings)
    };
    let (asked, body_bytes) = read_body(&server, &claim, body, parse).await?;
    let streams = asked.streams;
    let starting = Running::start(server, asked, claim, body_bytes);
    if !streams {
        let running = starting.await?;
        return Ok((running.syntax_header(), running.whole().await?).into_response());
    }
    let (syntax, chunks) = Running::stream(starting).await?;
    let data = |text| sse::Event::default().data(text);
    let events = chunks.map_ok(move |it| it.into_iter().map(data).collect());
    let response =
        stream_of(events, move |error| data(error.body().to_string()), Some(data("[DONE]".into())));
    Ok((syntax, response.await?).into_response())
}

type SyntaxHeader = Option<[(&'static str, String); 1]>;
/// The chunks that each event brings.
type Chunks = BoxStream<'static, Result<Vec<String>, ApiError>>;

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

    fn syntax_header(&self) -> SyntaxHeader {
        self.tool_syntax.map(|it| [("aotload-tool-syntax", it.to_string())])
    }

    async fn stream(
        starting: impl Future<Output = Result<Self, ApiError>> + Send + 'static,
    ) -> Result<(SyntaxHeader, Chunks), ApiError> {
        let mut starting = Box::pin(starting);
        match timeout(LOAD_PATIENCE, &mut starting).await {
            Ok(running) => running.map(|it| (it.syntax_header(), it.chunks())),
            Err(_) => Ok((None, starting.map_ok(Self::chunks).try_flatten_stream().boxed())),
        }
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
        off_thread(move || self.answer.whole()).await?.map(json_response)
    }

    fn chunks(self) -> Chunks {
        stream::try_unfold(self, |mut this| async move {
            if this.answer.has_ended() {
                return Ok(None);
            }
            let index = this.advance().await?;
            let has_usage = this.streams_usage && this.answer.has_ended();
            Ok(Some((this.answer.chunks(index, has_usage)?, this)))
        })
        .boxed()
    }
}

/// `failed` tells of an error that comes after the status.
async fn stream_of(
    batches: impl Stream<Item = Result<Vec<sse::Event>, ApiError>> + Send + 'static,
    failed: impl Fn(ApiError) -> sse::Event + Send + 'static,
    last: Option<sse::Event>,
) -> Result<Response, ApiError> {
    let mut batches = batches.boxed();
    let first = match timeout(QUEUE_PATIENCE, batches.try_next()).await {
        Ok(first) => first?.unwrap_or_default(),
        Err(_) => vec![sse::Event::default().comment("queued")],
    };
    let rest = batches.map(move |batch| batch.unwrap_or_else(|error| vec![failed(error)]));
    let rest = rest.flat_map(stream::iter).chain(stream::iter(last));
    let events = stream::iter(first).chain(rest).map(Ok::<_, Infallible>);
    Ok(Sse::new(events).keep_alive(sse::KeepAlive::new().interval(KEEP_ALIVE)).into_response())
}

fn random_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(()))
}
