//! The fields of a JSON object, with errors that name the field.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;
use std::sync::Mutex;

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::ApiError;
use crate::lock;

const MOST_NOTED_FIELDS: usize = 256;
const MOST_NAME_CHARS: usize = 64;

pub struct Fields {
    values: Map<String, Value>,
    /// The names that have been asked for.
    read: RefCell<BTreeSet<&'static str>>,
}

impl Fields {
    pub fn new(values: Map<String, Value>) -> Self {
        Self { values, read: RefCell::default() }
    }

    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        serde_json::from_slice(body).map(Self::new).map_err(|error| {
            let message = format!("the body is not a JSON object: {error}");
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message)
        })
    }

    /// Null, if it is absent.
    pub fn value(&self, name: &'static str) -> &Value {
        self.read.borrow_mut().insert(name);
        self.values.get(name).unwrap_or(&Value::Null)
    }

    /// The same without a copy, for a field that may be large.
    pub fn take(&mut self, name: &str) -> Value {
        self.values.get_mut(name).map(Value::take).unwrap_or_default()
    }

    pub fn set(&mut self, name: &str, value: Value) {
        self.values.insert(name.into(), value);
    }

    pub fn get<T: DeserializeOwned>(&self, name: &'static str) -> Result<Option<T>, ApiError> {
        Option::deserialize(self.value(name))
            .map_err(|error| ApiError::invalid(name, format!("{name}: {error}")))
    }

    pub fn flag(&self, name: &'static str) -> Result<bool, ApiError> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    pub fn within<T>(
        &self,
        name: &'static str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, ApiError>
    where
        T: DeserializeOwned + PartialOrd + Debug,
    {
        match self.get(name)? {
            Some(value) if !range.contains(&value) => {
                let (least, most) = range.into_inner();
                Err(ApiError::invalid(name, format!("{name} must be from {least:?} to {most:?}")))
            }
            value => Ok(value),
        }
    }
}

/// The names of the fields that requests had and nothing read. Each is logged once.
#[derive(Default)]
pub struct IgnoredFields(Mutex<BTreeSet<String>>);

impl IgnoredFields {
    pub(super) fn note(&self, Fields { values, read }: &Fields) {
        let read = read.borrow();
        for (name, _) in
            values.iter().filter(|(name, it)| !it.is_null() && !read.contains(name.as_str()))
        {
            let (name, mut noted) =
                (String::from_iter(name.chars().take(MOST_NAME_CHARS)), lock(&self.0));
            if noted.len() < MOST_NOTED_FIELDS && noted.insert(name.clone()) {
                log::warn!("a request has the field {name:?}, which is ignored");
            }
        }
    }
}

/// Clients send either for an option that is not set.
pub fn is_nothing(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}

pub fn unsupported(parameter: &str, what: impl Display) -> ApiError {
    refused(parameter, format!("{what} is not supported"))
}

/// For a valid value that cannot be honoured.
pub fn refused(parameter: &str, message: impl Into<String>) -> ApiError {
    ApiError::invalid(parameter, message).with_code("unsupported_parameter")
}
