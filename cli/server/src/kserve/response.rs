//! Writes an inference response, whose tensors are in its JSON or follow it as bytes.

use std::sync::Arc;

use axum::http::{HeaderValue, header};
use axum::response::Response;
use serde_json::{Value, json};

use super::compression::Coding;
use super::{JSON_LENGTH, elements, refusal};
use crate::claim::Claim;
use crate::error::ApiError;
use crate::signature::datatypes;
use crate::worker::tensors::Output;

/// An output as a client has asked for it.
pub struct Wanted<'a> {
    pub name: String,
    pub output: &'a Output,
    pub is_binary: bool,
}

/// `envelope` has all of the response's fields but the outputs.
pub fn write(
    envelope: &Value,
    outputs: &[Wanted],
    coding: Option<Coding>,
    claim: Arc<Claim>,
) -> Result<Response, ApiError> {
    let room =
        |Wanted { output: Output { dtype, bytes, .. }, is_binary, .. }: &Wanted| match is_binary {
            true => bytes.len(),
            false => bytes.len() / dtype.size() * elements::most_text_bytes(*dtype),
        };
    let room = outputs.iter().map(room).sum();
    claim.grow(room)?;
    let mut body = Vec::with_capacity(room + 4096);
    open(envelope, "outputs", &mut body);
    body.push(b'[');
    for (at, wanted) in outputs.iter().enumerate() {
        body.extend((at > 0).then_some(b','));
        let within = |problem| refusal(format!("output {}: {problem}", wanted.name));
        write_output(wanted, &mut body).map_err(within)?;
    }
    body.extend(b"]}");
    let json_len = body.len();
    let binary = || outputs.iter().filter(|it| it.is_binary);
    binary().for_each(|it| body.extend_from_slice(&it.output.bytes));

    if let Some(coding) = coding {
        claim.grow(body.len())?;
        body = coding.compress(&body)?;
    }
    let mut response = Response::new(claim.send(body));
    response
        .headers_mut()
        .extend(coding.map(|it| (header::CONTENT_ENCODING, HeaderValue::from_static(it.name()))));
    let mut content_type = "application/json";
    if binary().next().is_some() {
        content_type = "application/octet-stream";
        response.headers_mut().insert(JSON_LENGTH, json_len.into());
    }
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    Ok(response)
}

fn write_output(
    Wanted { name, output, is_binary }: &Wanted,
    body: &mut Vec<u8>,
) -> Result<(), String> {
    let fields =
        json!({"name": name, "datatype": datatypes::name_of(output.dtype)?, "shape": output.shape});
    if *is_binary {
        open(&fields, "parameters", body);
        body.extend(json!({"binary_data_size": output.bytes.len()}).to_string().bytes());
    } else {
        open(&fields, "data", body);
        elements::write(&output.bytes, output.dtype, body)
            .ok_or("JSON cannot hold its NaN or infinity; ask for it with binary_data")?;
    }
    body.push(b'}');
    Ok(())
}

/// Writes an object that is not empty, up to the value of one more field.
fn open(object: &Value, key: &str, body: &mut Vec<u8>) {
    body.extend(object.to_string().bytes());
    body.pop();
    body.extend(format!(",\"{key}\":").bytes());
}
