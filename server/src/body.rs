//! Receives a request's body and parses it, within the memory budget.

use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures::StreamExt;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use crate::api_error::{ApiError, Result};
use crate::budget::Account;
use crate::surrogates;

/// The most JSON values in a body.
const MAX_VALUES: usize = 1 << 21;
/// The most objects and lists in a body. They cost more memory than other values.
const MAX_CONTAINERS: usize = 1 << 19;
/// What a parsed value takes with its key and its place in a table, however short its text.
const VALUE_BYTES: usize = 128;
/// The memory that an object or a list takes on top of [`VALUE_BYTES`].
const CONTAINER_BYTES: usize = 256;
const MAX_UPLOAD_TIME: Duration = Duration::from_secs(300);
const MAX_UPLOAD_PAUSE: Duration = Duration::from_secs(30);
const DISCARD_TIME: Duration = Duration::from_secs(30);

/// Reads the rest of a refused body in the background. A client that is still sending would otherwise see a reset, and
/// not the reason.
pub fn discard(body: Body) {
    discard_chunks(body.into_data_stream());
}

fn discard_chunks(chunks: BodyDataStream) {
    tokio::spawn(timeout(DISCARD_TIME, chunks.take_while(|chunk| std::future::ready(chunk.is_ok())).count()));
}

/// A body that is arriving. Whatever is left of it when this is dropped is discarded.
pub struct Upload(Option<BodyDataStream>);

impl Upload {
    pub fn new(body: Body) -> Self {
        Self(Some(body.into_data_stream()))
    }

    /// Receives the whole body. Memory is charged as the bytes arrive, so a client gains nothing by announcing a large
    /// body and not sending it.
    pub async fn receive(mut self, limit: usize, account: &Account) -> Result<Vec<u8>> {
        let too_large =
            || ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than {limit} bytes"));
        let too_slow = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive");
        let chunks = self.0.as_mut().expect("it is not being dropped");
        if HttpBody::size_hint(chunks).lower() > limit as u64 {
            return Err(too_large());
        }
        let deadline = Instant::now() + MAX_UPLOAD_TIME;
        let mut bytes = Vec::new();
        let next_deadline = || deadline.min(Instant::now() + MAX_UPLOAD_PAUSE);
        while let Some(chunk) = timeout_at(next_deadline(), chunks.next()).await.map_err(too_slow)? {
            let chunk = chunk.map_err(|why| ApiError::invalid(format!("cannot read the body: {why}")))?;
            if bytes.len() + chunk.len() > limit {
                return Err(too_large());
            }
            // Each stage of a request's preparation holds its text and a copy.
            account.take(2 * chunk.len(), "its body")?;
            bytes.extend_from_slice(&chunk);
        }
        self.0 = None;
        Ok(bytes)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(chunks) = self.0.take() {
            discard_chunks(chunks);
        }
    }
}

/// How much a JSON text holds, counted without parsing it.
#[derive(Debug, Default, PartialEq, Eq)]
struct JsonCounts {
    values: usize,
    containers: usize,
}

impl JsonCounts {
    /// Counts the values in a JSON text. It stops at the first count that passes its limit.
    fn of(text: &[u8]) -> Self {
        let mut counts = Self::default();
        let mut bytes = text.iter();
        while let Some(byte) = bytes.next().filter(|_| counts.is_within_limits()) {
            match byte {
                b',' => counts.values += 1,
                b'[' | b'{' => {
                    counts.values += 1;
                    counts.containers += 1;
                }
                b'"' => bytes = after_string(bytes.as_slice()).iter(),
                _ => {}
            }
        }
        counts
    }

    fn is_within_limits(&self) -> bool {
        self.values <= MAX_VALUES && self.containers <= MAX_CONTAINERS
    }
}

/// What follows the JSON string that `text` is the inside of.
fn after_string(mut text: &[u8]) -> &[u8] {
    while let Some(at) = memchr::memchr2(b'"', b'\\', text) {
        if text[at] == b'"' {
            return &text[at + 1..];
        }
        text = text.get(at + 2..).unwrap_or_default();
    }
    &[]
}

/// Takes the memory that the parsed values of a JSON text need beyond the text itself.
fn charge_values(text: &[u8], account: &Account) -> Result<()> {
    let counts = JsonCounts::of(text);
    if !counts.is_within_limits() {
        let message = format!("the body has more than {MAX_VALUES} values, or {MAX_CONTAINERS} objects and lists");
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    account.take(counts.values * VALUE_BYTES + counts.containers * CONTAINER_BYTES, "its JSON values")
}

/// Parses a body, which must be a JSON object, and charges its memory to `account`.
pub fn parse(mut bytes: Vec<u8>, account: &Account) -> Result<Value> {
    charge_values(&bytes, account)?;
    surrogates::replace_lone(&mut bytes);
    match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(ApiError::invalid("the body must be a JSON object")),
        Err(why) => Err(ApiError::invalid(format!("the body is not valid JSON of at most 127 levels: {why}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn punctuation_within_strings_is_not_counted() {
        let counts = JsonCounts::of(br#"{"a,[": "\\", "b": ["\",{", 2]}"#);
        assert_eq!(counts, JsonCounts { values: 4, containers: 2 });
    }
}
