//! Decides who is served: by key, and by `Host` and `Origin`, which keep web pages from using a local server.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{self, Request};
use axum::http::uri::{Authority, Uri};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::api_error::{ApiError, Protocol, Result};
use crate::body::discard;
use crate::state::State;

/// The middleware that checks `Host`, `Origin` and the API key, and answers CORS preflight requests.
pub async fn guard(state: extract::State<Arc<State>>, mut request: Request, next: Next) -> Response {
    let protocol = Protocol::of(request.uri().path());
    let headers = request.headers();
    let origin = headers.get(header::ORIGIN).cloned();
    let requested_headers = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    if let Err(api_error) = check_host(&state, headers).and_then(|()| check_origin(&state, headers)) {
        discard(request.into_body());
        return api_error.response(protocol);
    }
    let is_open = matches!(request.uri().path(), "/" | "/health");
    let mut response = if request.method() == Method::OPTIONS && origin.is_some() {
        (StatusCode::NO_CONTENT, [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE")]).into_response()
    } else if is_open {
        next.run(request).await
    } else if let Some(caller) = state.settings.keys.identify(headers) {
        request.extensions_mut().insert(caller);
        next.run(request).await
    } else {
        discard(request.into_body());
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key").response(protocol)
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
        headers.extend(
            requested_headers.map(|requested_headers| (header::ACCESS_CONTROL_ALLOW_HEADERS, requested_headers)),
        );
    }
    response
}

/// Defends against DNS rebinding, by which a page reaches a local server under a name of its own. An address cannot be
/// rebound, and a server that is open to the network behind a key may have any name.
fn check_host(state: &State, headers: &HeaderMap) -> Result<()> {
    let Some(given) = headers.get(header::HOST) else { return Ok(()) };
    let settings = &state.settings;
    let is_known = Authority::try_from(given.as_bytes()).is_ok_and(|authority| {
        let host = authority.host();
        let is_listed = |name: &String| name == "*" || name.eq_ignore_ascii_case(host);
        address(host).is_some() || is_local(host) || settings.hosts.iter().chain([&settings.host]).any(is_listed)
    });
    if is_known || (!state.is_loopback && !settings.keys.is_empty()) {
        return Ok(());
    }
    Err(ApiError::new(StatusCode::FORBIDDEN, format!("the host {given:?} is not allowed; name it with --allow-host")))
}

/// Admits pages on loopback, listed ones, and the server's own, whose origin is the `Host` that has been checked.
fn check_origin(state: &State, headers: &HeaderMap) -> Result<()> {
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
    let is_own =
        |uri: &Uri| uri.authority().zip(headers.get(header::HOST)).is_some_and(|(own, host)| host == own.as_str());
    let is_listed = |listed: &String| {
        listed == "*" || listed.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes())
    };
    if state.settings.origins.iter().any(is_listed)
        || Uri::try_from(origin.as_bytes()).is_ok_and(|uri| uri.host().is_some_and(is_local) || is_own(&uri))
    {
        return Ok(());
    }
    Err(ApiError::new(
        StatusCode::FORBIDDEN,
        format!("the origin {origin:?} is not allowed; name it with --allow-origin"),
    ))
}

fn address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

/// Whether a name or an address can only mean this machine.
pub fn is_local(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || address(host).is_some_and(|address| address.is_loopback())
}
