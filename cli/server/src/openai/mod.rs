//! OpenAI's completions and chat completions.

mod request;
mod response;

use std::convert::Infallible;
use std::sync::Arc;

use aotload_engine::{Error, Prompt};
use aotload_text::Error as TextError;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response, Sse, sse};
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use request::Endpoint;
use response::Answer;

use crate::error::ApiError;
use crate::language::Event;
use crate::{Server, body, off_thread};

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v1/chat/completions", post(|server, body| complete(server, body, Endpoint::Chat)))
        .route("/v1/completions", post(|server, body| complete(server, body, Endpoint::Text)))
}

/// When the client leaves, this or its stream is dropped, which cancels the request.
async fn complete(
    server: State<Arc<Server>>,
    body: Body,
    endpoint: Endpoint,
) -> Result<Response, ApiError> {
    let settings = &server.settings;
    let body = body::read(body, settings.body_limit, settings.read_timeout).await?;
    let completion = request::parse(endpoint, &body, settings)?;
    let lease = server.language_model(completion.model.as_deref()).await?;
    let mut answer = Answer::new(lease.name(), endpoint, &completion);
    let (streams, mut request) = (completion.streams, completion.request);
    let (encoder, name) = (lease.encoder().clone(), lease.name().to_owned());
    let parameter = if endpoint == Endpoint::Chat { "messages" } else { "prompt" };
    let prompt = std::mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new()));
    let tokens = off_thread(move || encoder.encode(&prompt)).await?;
    request.prompt = tokens.map_err(|bad| refusal(parameter, bad.with_name(name)))?.into();
    let mut events = lease.submit(vec![request])?;
    drop(lease);
    // The status waits for the first event, so that most errors can still have their own.
    let first = loop {
        match events.next().await.ok_or_else(|| ApiError::internal("the model has gone"))? {
            // All else has been checked.
            Event::Refused { error, .. } => return Err(refusal("logit_bias", error)),
            Event::Ended { outcome: Err(error), .. } => return Err(error),
            Event::Ended { outcome: Ok(generated), .. } if !streams => {
                return Ok(Json(answer.whole(&generated)).into_response());
            }
            first if streams => break first,
            _ => {}
        }
    };
    let events = stream::iter([first]).chain(events);
    let chunks = events.flat_map(move |event| stream::iter(answer.chunks(event)));
    Ok(Sse::new(chunks.map(|data| Ok::<_, Infallible>(sse::Event::default().data(data))))
        .into_response())
}

fn refusal(parameter: &str, bad: Error) -> ApiError {
    let invalid = |parameter| ApiError::invalid(parameter, bad.to_string());
    let too_long = || invalid(parameter).with_code("context_length_exceeded");
    match &bad {
        Error::PromptTooLong { .. } | Error::PromptExceedsCache { .. } => too_long(),
        Error::Text(cause) => match **cause {
            TextError::FarTooLong { .. } => too_long(),
            TextError::BadTemplateArgument { .. } => invalid("chat_template_kwargs"),
            // The fault may be the template's own.
            TextError::TemplateFailed { .. } => {
                ApiError::new(StatusCode::BAD_REQUEST, "template_failed", bad.to_string())
            }
            _ => invalid(parameter),
        },
        _ => invalid(parameter),
    }
}
