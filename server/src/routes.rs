//! The paths, and the routes that generate nothing.

use std::sync::Arc;

use axum::extract::{self, Path, Request};
use axum::http::{StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use crate::api::{chat, completions, infill, messages, responses, retrieval, tokens};
use crate::api_error::{ApiError, Protocol, Result};
use crate::body::discard;
use crate::exchange::{self, AnswerRequest, ReadRequest, StartRetrieval};
use crate::keys::Caller;
use crate::models::{Listing, ModelSpec};
use crate::state::{Phase, State};
use crate::target::Target;
use crate::{guard, observe, page};

type Shared = extract::State<Arc<State>>;

pub fn router(state: Arc<State>) -> Router {
    let generating = |read: ReadRequest| post(move |state: Shared, request| exchange::generate(state.0, request, read));
    let retrieving =
        |start: StartRetrieval| post(move |state: Shared, request| exchange::retrieve(state.0, request, start));
    let not_found = |request| missing(StatusCode::NOT_FOUND, request);
    let api = [
        ("/chat/completions", generating(chat::read)),
        ("/completions", generating(completions::read)),
        ("/responses", generating(responses::read)),
        ("/responses/{id}", get(responses::retrieve).delete(responses::delete).post(not_found)),
        ("/messages", generating(messages::read)),
        ("/infill", generating(infill::read)),
        ("/embeddings", retrieving(retrieval::embeddings)),
        ("/rerank", retrieving(retrieval::rerank)),
        ("/reranking", retrieving(retrieval::rerank)),
        ("/messages/count_tokens", answering(messages::count)),
        ("/chat/completions/render", answering(chat::render)),
        ("/tokenize", answering(tokens::tokenize)),
        ("/detokenize", answering(tokens::detokenize)),
        ("/tokenizer_info", get(tokenizer_info)),
        ("/tokenizer_info/{*id}", get(tokenizer_info)),
        ("/models", get(models)),
        ("/models/", get(models)),
        ("/models/{*id}", get(model)),
        ("/metrics", get(metrics)),
    ];
    // Clients disagree on whether a base URL ends in `/v1`.
    let add = |router: Router<_>, (path, handler): (&str, MethodRouter<_>)| {
        router.route(&format!("/v1{path}"), handler.clone()).route(path, handler)
    };
    api.into_iter()
        .fold(Router::new(), add)
        .route("/v2/rerank", retrieving(retrieval::rerank))
        .route("/health", get(health))
        .route("/status", get(status))
        .route("/", get(page::page))
        .fallback(not_found)
        .method_not_allowed_fallback(|request| missing(StatusCode::METHOD_NOT_ALLOWED, request))
        .layer(from_fn_with_state(state.clone(), guard::guard))
        .layer(from_fn_with_state(state.clone(), observe::observe))
        .with_state(state)
}

/// A route that needs the tokenizer and the template, but never waits for the model.
fn answering(answerer: AnswerRequest) -> MethodRouter<Arc<State>> {
    post(move |state: Shared, request| exchange::answer(state.0, request, answerer))
}

fn respond(outcome: Result<Value>, protocol: Protocol) -> Response {
    outcome.map_or_else(|api_error| api_error.response(protocol), |body| Json(body).into_response())
}

async fn missing(status: StatusCode, request: Request) -> Response {
    let (head, body) = request.into_parts();
    discard(body);
    let path = head.uri.path();
    ApiError::new(status, format!("there is no route for {} {path}", head.method)).response(Protocol::of(path))
}

/// Describes a model under one of its names, with the fields that either protocol's clients look for.
fn describe(state: &State, listing: &Listing) -> Result<Value> {
    let context = state.models.report(listing.model).context.ok_or_else(|| state.unavailable())?;
    let base = &state.models.specs[listing.model].names[0];
    Ok(json!({
        "id": listing.name,
        "object": "model",
        "type": "model",
        "created": state.started_at.as_second(),
        "created_at": format!("{:.0}", state.started_at),
        "owned_by": "tensorweld",
        "lifecycle": "active",
        "display_name": if listing.is_adapter { &listing.name } else { base },
        "parent": listing.is_adapter.then_some(base),
        "context_length": context,
        "max_model_len": context,
        "max_input_tokens": context,
    }))
}

async fn models(state: Shared) -> Response {
    let data: Result<Vec<Value>> = state.models.listings.iter().map(|listing| describe(&state, listing)).collect();
    respond(data.map(|data| json!({"object": "list", "data": data, "has_more": false})), Protocol::OpenAi)
}

async fn model(state: Shared, id: Option<Path<String>>) -> Response {
    let listing = state.models.find(id.as_ref().map(|id| id.as_str()));
    respond(listing.and_then(|listing| describe(&state, listing)), Protocol::OpenAi)
}

/// Describes the tokenizer of the model that the path names, or else of the first.
async fn tokenizer_info(state: Shared, id: Option<Path<String>>) -> Response {
    let describing = async {
        state.ready()?;
        let target = Target::when_loaded(&state, state.models.find(id.as_ref().map(|id| id.as_str()))?).await?;
        Ok(tokens::info(&target.tokenizer()?))
    };
    respond(describing.await, Protocol::OpenAi)
}

async fn health(state: Shared) -> Response {
    let (status, api_error) = match (state.phase(), state.stall()) {
        (Phase::Ready, None) => return Json(json!({"status": Phase::Ready.name()})).into_response(),
        (Phase::Ready, Some(why)) => ("stalled", ApiError::unavailable(why)),
        (phase, _) => (phase.name(), state.unavailable()),
    };
    let mut body = api_error.body(Protocol::OpenAi);
    body["status"] = status.into();
    (api_error.status, [(header::RETRY_AFTER, "2")], Json(body)).into_response()
}

async fn status(state: Shared, Extension(caller): Extension<Caller>) -> Json<Value> {
    let describe = |(index, spec): (usize, &ModelSpec)| {
        let report = state.models.report(index);
        let reserved = spec.reservations.iter().map(|part| (part.device.clone(), Value::from(part.bytes)));
        json!({
            "id": spec.names[0],
            "state": report.state,
            "loads": report.loads,
            "device": report.device,
            "context_length": report.context,
            "reserved_bytes": Value::from_iter(reserved),
            "engine": report.status,
        })
    };
    let models = Vec::from_iter(state.models.specs.iter().enumerate().map(describe));
    let requests = state.activity.snapshot(caller);
    Json(json!({
        "status": state.phase().name(),
        "version": env!("CARGO_PKG_VERSION"),
        "uptime_seconds": state.started.elapsed().as_secs_f64(),
        "model": models[0]["id"],
        "device": models.iter().find_map(|model| model["device"].as_str()),
        "context_length": models[0]["context_length"],
        "engine": (state.phase() != Phase::Loading).then(|| state.models.status()),
        "models": models,
        "request_bytes": state.budget.used(),
        "active": requests.active,
        "recent": requests.recent,
    }))
}

async fn metrics(state: Shared) -> Response {
    let text = state.metrics.encode(&state.models.status());
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response()
}
