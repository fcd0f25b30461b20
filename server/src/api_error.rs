//! Errors, in each protocol's shape. A fault that the same request would meet again is a 4xx, since clients retry the
//! rest.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tensorweld_runtime::{Error, TextError};

pub type Result<T> = std::result::Result<T, ApiError>;

/// The error code for a prompt that does not fit the context.
pub const CONTEXT_OVERFLOW: &str = "context_length_exceeded";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    OpenAi,
    Anthropic,
}

impl Protocol {
    pub fn of(path: &str) -> Self {
        if path.strip_prefix("/v1").unwrap_or(path).starts_with("/messages") { Self::Anthropic } else { Self::OpenAi }
    }
}

/// An error response, before it is put into a protocol's shape.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The field of the request that is at fault.
    pub param: Option<String>,
    pub code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    /// A 429 error, for a request that other requests are in the way of.
    pub fn busy(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded")
    }

    pub fn with_param(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// Converts an error of the model. `prompt` is the name of the field that holds the prompt.
    pub fn from_model(error: &Error, prompt: &str) -> Self {
        let message = error.to_string();
        match error {
            // Clients recognise overflow by these words.
            Error::ContextOverflow { needed, context, .. } => {
                let message = format!("prompt is too long: {needed} tokens > {context} maximum");
                Self::invalid(message).with_param(prompt).with_code(CONTEXT_OVERFLOW)
            }
            Error::QueueFull { .. } => Self::busy(message),
            Error::Lost(_) | Error::Device(_) | Error::Resources(_) => Self::unavailable(message),
            Error::BadLogits { .. } => Self::new(StatusCode::UNPROCESSABLE_ENTITY, message),
            Error::Text(TextError::Grammar(_)) | Error::InvalidOption(_) => Self::invalid(message),
            _ => Self::invalid(message).with_param(prompt),
        }
    }

    pub fn body(&self, protocol: Protocol) -> Value {
        let (openai, anthropic) = match self.status.as_u16() {
            401 => ("invalid_request_error", "authentication_error"),
            403 => ("permission_error", "permission_error"),
            404 => ("invalid_request_error", "not_found_error"),
            413 => ("invalid_request_error", "request_too_large"),
            429 => ("rate_limit_error", "rate_limit_error"),
            503 => ("server_error", "overloaded_error"),
            500.. => ("server_error", "api_error"),
            _ => ("invalid_request_error", "invalid_request_error"),
        };
        let Self { message, param, code, .. } = self;
        match protocol {
            Protocol::OpenAi => json!({"error": {"message": message, "type": openai, "param": param, "code": code}}),
            Protocol::Anthropic => json!({"type": "error", "error": {"type": anthropic, "message": message}}),
        }
    }

    pub fn response(&self, protocol: Protocol) -> Response {
        let mut response = (self.status, Json(self.body(protocol))).into_response();
        let extra = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "2")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response.headers_mut().extend(extra.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
