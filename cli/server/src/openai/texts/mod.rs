//! Embeddings, and the ranking of documents as vLLM and llama.cpp have it.

mod tokens;

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use tokens::{Inputs, Tokenizing, Truncation};
use tokio::sync::oneshot;

use super::fields::{Fields, refused};
use super::{json_response, random_id, read_body};
use crate::claim::Claim;
use crate::error::ApiError;
use crate::kind::Kind;
use crate::models::Lease;
use crate::worker::texts::Job;
use crate::worker::{Interface, Setback};
use crate::{Server, off_thread};

/// What both routes ask of a model.
struct Question {
    kind: Kind,
    model: Option<String>,
    inputs: Inputs,
    truncation: Truncation,
    /// The length of a row, if the request names one.
    dimensions: Option<usize>,
}

impl Question {
    fn new(kind: Kind, inputs: Inputs, fields: &Fields) -> Result<Self, ApiError> {
        let (model, dimensions) = (fields.get("model")?, fields.get("dimensions")?);
        Ok(Self { kind, model, inputs, truncation: Truncation::parse(fields)?, dimensions })
    }
}

struct Rows {
    /// What clients know the model by.
    model: String,
    values: Vec<f32>,
    width: usize,
    tokens: usize,
}

/// A body with a list that is written as it is, since a tree of values would be many times as large.
#[derive(Serialize)]
struct Listing<'a, Item> {
    #[serde(flatten)]
    envelope: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<&'a [Item]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    results: Option<&'a [Item]>,
}

impl Rows {
    fn envelope(&self) -> Value {
        let usage = json!({"prompt_tokens": self.tokens, "total_tokens": self.tokens});
        json!({"object": "list", "model": self.model, "usage": usage})
    }
}

async fn compute(
    server: &Server,
    question: &Arc<Question>,
    claim: &Arc<Claim>,
) -> Result<Rows, ApiError> {
    let once = |lease: Lease| async move {
        let encoding = lease.revision().profile().map_err(ApiError::from)?.encoding.clone();
        let (Interface::Texts { tokenizer, queue }, Some(encoding)) =
            (&lease.loaded().worker.interface, encoding)
        else {
            return Err(Setback::Failed(ApiError::panicked()));
        };
        let (model, width) = (lease.name().to_owned(), encoding.width);
        if question.dimensions.is_some_and(|it| it != width) {
            return Err(refused(
                "dimensions",
                format!("{model} gives {width} dimensions, and no other number"),
            )
            .into());
        }
        let (tokenizer, question, claim) =
            (Arc::clone(tokenizer), Arc::clone(question), Arc::clone(claim));
        let tokenize = move || {
            let Question { inputs, truncation, .. } = &*question;
            Tokenizing {
                tokenizer: &tokenizer,
                encoding: &encoding,
                truncation: *truncation,
                claim: &claim,
            }
            .all(inputs)
        };
        let texts = off_thread(tokenize).await??;
        let ((reply, outcome), tokens) =
            (oneshot::channel(), texts.iter().map(|it| it.tokens.len()).sum());
        queue.push(Job { texts, reply, hold: lease.hold() })?;
        drop(lease);
        Ok(Rows { model, values: outcome.await.map_err(|_| ApiError::panicked())??, width, tokens })
    };
    let model = server.models.choose(question.model.as_deref(), question.kind)?;
    let rows = server.models.call(model, question.kind, once).await?;
    match rows.values.iter().all(|it| it.is_finite()) {
        true => Ok(rows),
        false => Err(ApiError::internal(format!("{} has given NaN or an infinity", rows.model))),
    }
}

#[derive(Serialize)]
struct Embedding<'a> {
    object: &'static str,
    index: usize,
    embedding: Vector<'a>,
}

struct Vector<'a> {
    values: &'a [f32],
    is_base64: bool,
}

impl Serialize for Vector<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !self.is_base64 {
            return self.values.serialize(serializer);
        }
        let bytes = Vec::from_iter(self.values.iter().flat_map(|it| it.to_le_bytes()));
        BASE64_STANDARD.encode(bytes).serialize(serializer)
    }
}

pub async fn embed(
    State(server): State<Arc<Server>>,
    Extension(claim): Extension<Arc<Claim>>,
    body: Body,
) -> Result<Response, ApiError> {
    let parse = |fields: &mut Fields, _: &Server| {
        let is_base64 = match fields.get::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            _ => {
                return Err(ApiError::invalid(
                    "encoding_format",
                    "encoding_format must be float or base64",
                ));
            }
        };
        Ok((Question::new(Kind::Embed, Inputs::to_embed(fields)?, fields)?, is_base64))
    };
    let ((question, is_base64), parsed_bytes) = read_body(&server, &claim, body, parse).await?;
    claim.shrink(parsed_bytes.saturating_sub(question.inputs.bytes()));
    let rows = compute(&server, &Arc::new(question), &claim).await?;
    let write = move || {
        let item = |(index, values)| Embedding {
            object: "embedding",
            index,
            embedding: Vector { values, is_base64 },
        };
        let data = Vec::from_iter(rows.values.chunks(rows.width).enumerate().map(item));
        let text = claim.write_json(&Listing {
            envelope: rows.envelope(),
            data: Some(&data),
            results: None,
        })?;
        Ok(json_response(claim.send(text)))
    };
    off_thread(write).await?
}

pub async fn rerank(
    State(server): State<Arc<Server>>,
    Extension(claim): Extension<Arc<Claim>>,
    body: Body,
) -> Result<Response, ApiError> {
    let parse = |fields: &mut Fields, _: &Server| {
        // As in vLLM, 0 is all.
        let top = fields.get("top_n")?.filter(|&it| it > 0).unwrap_or(usize::MAX);
        let has_documents = fields.get("return_documents")?.unwrap_or(true);
        Ok((Question::new(Kind::Rerank, Inputs::to_rank(fields)?, fields)?, top, has_documents))
    };
    let ((question, top, has_documents), parsed_bytes) =
        read_body(&server, &claim, body, parse).await?;
    // The answer repeats the documents.
    claim.shrink(parsed_bytes.saturating_sub(2 * question.inputs.bytes()));
    let question = Arc::new(question);
    let rows = compute(&server, &question, &claim).await?;
    let write = move || {
        let mut ranked = Vec::from_iter(rows.values.iter().enumerate());
        ranked.sort_by(|one, other| other.1.total_cmp(one.1));
        let result = |&(index, score): &(usize, &f32)| {
            let mut result = json!({"index": index, "relevance_score": score});
            if let (true, Inputs::Pairs { documents, .. }) = (has_documents, &question.inputs) {
                result["document"] = json!({"text": documents[index]});
            }
            result
        };
        let (results, mut envelope) =
            (Vec::from_iter(ranked.iter().take(top).map(result)), rows.envelope());
        envelope["id"] = random_id("rerank-").into();
        let text = claim.write_json(&Listing { envelope, data: None, results: Some(&results) })?;
        Ok(json_response(claim.send(text)))
    };
    off_thread(write).await?
}
