//! How requests use the store: `previous_response_id`, `item_reference`, and `GET` and `DELETE /v1/responses/ID`.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{self, Path};
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};
use tensorweld_runtime::Chat;

use super::store::{self, Item, MAX_HISTORY_BYTES, Salt};
use crate::api_error::{ApiError, Protocol, Result};
use crate::field::Field;
use crate::keys::Caller;
use crate::state::State;

/// The input items of a request, with the stored items that it refers to put in their places.
pub struct Transcript {
    state: Arc<State>,
    caller: Caller,
    salt: Salt,
    items: Vec<Arc<Item>>,
    /// Whether the response is to be stored.
    pub is_kept: bool,
}

impl Transcript {
    /// Resolves a request's references, and calls `read` on each item of the whole conversation in turn.
    pub fn read(
        body: &Field,
        input: &Field,
        state: &Arc<State>,
        caller: Caller,
        mut read: impl FnMut(&Field) -> Result<()>,
    ) -> Result<Self> {
        let salt = Salt::new(body.get("cache_salt").text()?.unwrap_or_default());
        let wants_keeping = body.get("store").flag()? != Some(false);
        let previous = body.get("previous_response_id");
        let unknown = || {
            previous
                .invalid("no such response is stored; send the whole history")
                .with_code("previous_response_not_found")
        };
        let earlier = previous.text()?.map(|id| state.store.history(caller, salt, id).ok_or_else(unknown));
        let mut items = earlier.transpose()?.unwrap_or_default();
        if items.len() + input.items()?.count() > Chat::MAX_MESSAGES {
            return Err(input.invalid(format!("a conversation may have {} items", Chat::MAX_MESSAGES)));
        }

        // A short request could otherwise stand for any amount of text.
        let mut recalled_bytes = 0;
        let mut recall = |item: &Item, field: &Field| {
            recalled_bytes += item.bytes();
            let why = || format!("the stored items of a conversation may take {} MiB", MAX_HISTORY_BYTES >> 20);
            if recalled_bytes > MAX_HISTORY_BYTES { Err(field.invalid(why())) } else { Ok(item.value()) }
        };
        for item in &items {
            read(&Field::named(&recall(item, &previous)?, previous.path()))?;
        }
        for field in input.items()? {
            if is_reference(field.value) {
                let id = field.get("id");
                let item = state.store.item(caller, salt, id.required_text()?);
                let item = item.ok_or_else(|| id.invalid("no such item is stored; send the item itself"))?;
                read(&Field::named(&recall(&item, &field)?, field.path()))?;
                items.push(item);
            } else {
                read(&field)?;
                items.extend(wants_keeping.then(|| Item::new(field.value, salt)));
            }
        }
        let is_kept = wants_keeping && items.iter().map(|item| item.bytes()).sum::<usize>() <= MAX_HISTORY_BYTES;
        Ok(Self { state: state.clone(), caller, salt, items: if is_kept { items } else { Vec::new() }, is_kept })
    }

    /// Stores the finished response to these items, if it is to be kept.
    pub fn keep(&mut self, response: &Value) {
        if self.is_kept {
            let mut items = std::mem::take(&mut self.items);
            items.extend(response["output"].as_array().into_iter().flatten().map(|item| Item::new(item, self.salt)));
            let id = response["id"].as_str().unwrap_or_default().to_owned();
            let stored = store::Response { id, salt: self.salt, json: response.to_string().into(), items };
            self.state.store.insert(self.caller, stored);
        }
    }
}

fn is_reference(item: &Value) -> bool {
    item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null() && !item["id"].is_null())
}

/// The size of the stored items that a body stands for, up to the most that it may. A short body can thus be heavy.
pub fn recalled_bytes(body: &Value, state: &State, caller: Caller) -> usize {
    let salt = Salt::new(body["cache_salt"].as_str().unwrap_or_default());
    let earlier = body["previous_response_id"].as_str().and_then(|id| state.store.history(caller, salt, id));
    let references = body["input"].as_array().into_iter().flatten().filter(|item| is_reference(item));
    let referred = references.filter_map(|item| state.store.item(caller, salt, item["id"].as_str()?));
    earlier.into_iter().flatten().chain(referred).map(|item| item.bytes()).sum::<usize>().min(MAX_HISTORY_BYTES)
}

type Id = std::result::Result<Path<String>, PathRejection>;

/// Handles `GET /v1/responses/ID`.
pub async fn retrieve(state: extract::State<Arc<State>>, caller: Extension<Caller>, id: Id, uri: Uri) -> Response {
    if uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        let api_error = ApiError::invalid("stream: a stored response cannot be streamed again").with_param("stream");
        return api_error.response(Protocol::OpenAi);
    }
    let json = id.ok().and_then(|id| state.store.json(*caller, &id));
    json.map_or_else(missing, |json| ([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

/// Handles `DELETE /v1/responses/ID`.
pub async fn delete(state: extract::State<Arc<State>>, caller: Extension<Caller>, id: Id) -> Response {
    match id {
        Ok(Path(id)) if state.store.delete(*caller, &id) => {
            Json(json!({"id": id, "object": "response.deleted", "deleted": true})).into_response()
        }
        _ => missing(),
    }
}

/// Another caller's response gets the same answer as one that never was.
fn missing() -> Response {
    ApiError::new(StatusCode::NOT_FOUND, "no such response is stored").response(Protocol::OpenAi)
}
