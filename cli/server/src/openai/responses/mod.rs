//! The Responses API. A request becomes a chat, and that chat's chunks become its output.

mod output;
mod request;

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use output::Output;
use request::RENAMED;

use super::fields::Fields;
use super::{Endpoint, Running, json_response, read_body, stream_of};
use crate::Server;
use crate::claim::Claim;
use crate::error::ApiError;

pub async fn respond(
    State(server): State<Arc<Server>>,
    Extension(claim): Extension<Arc<Claim>>,
    body: Body,
) -> Result<Response, ApiError> {
    answer(server, claim, body).await.map_err(|error| error.renamed(&RENAMED))
}

async fn answer(server: Arc<Server>, claim: Arc<Claim>, body: Body) -> Result<Response, ApiError> {
    let parse = |fields: &mut Fields, server: &Server| {
        let echo = request::into_chat(fields)?;
        Ok((echo, super::request::parse(Endpoint::Chat, fields, &server.settings)?))
    };
    let ((echo, mut asked), _) = read_body(&server, &claim, body, parse).await?;
    let (streams, mut output) =
        (asked.streams, Output::new(echo, asked.streams, Arc::clone(&claim)));
    asked.streams_usage = true;
    // The body stays claimed, since the answer repeats its tools and instructions.
    let starting = Running::start(server, asked, claim, 0);
    if !streams {
        let running = starting.await?;
        let (syntax, mut chunks) = (running.syntax_header(), running.chunks());
        while let Some(chunks) = chunks.try_next().await? {
            output.take(&chunks)?;
        }
        return Ok((syntax, json_response(output.whole()?)).into_response());
    }
    let (syntax, chunks) = Running::stream(starting).await?;
    let events = stream::try_unfold(Some((chunks, output)), |state| async move {
        let Some((mut chunks, mut output)) = state else { return Ok(None) };
        let Some(next) = chunks.next().await else { return Ok(None) };
        match next.and_then(|it| output.take(&it)) {
            Ok(events) => Ok(Some((events, Some((chunks, output))))),
            Err(error) => Ok(Some((output.fail(error.renamed(&RENAMED))?, None))),
        }
    });
    Ok((syntax, stream_of(events, |error| output::error_event(&error, 0), None).await?)
        .into_response())
}
