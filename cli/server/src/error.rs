//! Errors in OpenAI's shape, which the routes change for the Open Inference Protocol.

use std::fmt;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};

use crate::failure::Failure;

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
    parameter: Option<String>,
    /// Set if a model cannot be served.
    failure: Option<Box<Failure>>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), parameter: None, failure: None }
    }

    pub fn invalid(parameter: &str, message: impl Into<String>) -> Self {
        Self {
            parameter: Some(parameter.into()),
            ..Self::new(StatusCode::BAD_REQUEST, "invalid_value", message)
        }
    }

    pub fn unavailable(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    pub fn panicked() -> Self {
        Self::internal("an internal check failed")
    }

    /// For the operator's terminal.
    pub fn into_failure(self) -> Failure {
        self.failure.map_or_else(|| Failure::new(self.message), |failure| *failure)
    }

    /// Whether the same request could work a moment later.
    pub fn is_busy(&self) -> bool {
        self.status == StatusCode::TOO_MANY_REQUESTS
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }

    /// For a request that was translated: each pair is a field's name there, and the client's own.
    pub fn renamed(mut self, names: &[(&str, &str)]) -> Self {
        if let Some((theirs, own)) = names.iter().find(|it| Some(it.0) == self.parameter.as_deref())
        {
            (self.parameter, self.message) =
                (Some((*own).into()), self.message.replace(theirs, own));
        }
        self
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.parameter, "code": self.code}})
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        let error = Self::unavailable("model_failed", failure.to_string());
        Self { failure: Some(failure.into()), ..error }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        let body = Json(self.body());
        (self.status, advice, Extension(self), body).into_response()
    }
}
