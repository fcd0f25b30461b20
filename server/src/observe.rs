//! Follows each request from its arrival to its line in the log, and feeds the metrics. Nothing here holds a request's
//! text.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{self, MatchedPath, Request};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use tensorweld_runtime::{Event, Finish};

use crate::activity::RequestStats;
use crate::state::State;

/// The status that nginx logs for a client that has left.
const CLIENT_CLOSED_REQUEST: u16 = 499;
/// The most characters of an unknown path that the log shows.
const MAX_LOGGED_PATH: usize = 100;

/// Keeps a request among the active ones, and logs it when it is dropped. A stream holds it after the handler has
/// returned.
pub struct RequestTracker {
    state: Arc<State>,
    id: u64,
    /// The route under which the metrics count the request.
    label: String,
    arrived: Instant,
}

/// How far one choice has got.
#[derive(Clone, Default)]
pub struct ChoiceProgress {
    prefilled: Option<usize>,
    last_token: Option<Instant>,
}

/// The middleware that logs and counts every request, and gives each POST a [`RequestTracker`].
pub async fn observe(state: extract::State<Arc<State>>, mut request: Request, next: Next) -> Response {
    let matched = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    // Other paths are the client's own text, so as labels of a metric they would have no bound.
    let label = matched.unwrap_or("other").to_owned();
    let unknown = || request.uri().path().escape_default().take(MAX_LOGGED_PATH).collect();
    let route = matched.map_or_else(unknown, String::from);
    if request.method() != Method::POST {
        let method = request.method().clone();
        let response = next.run(request).await;
        let status = response.status();
        state.metrics.count(&label, status.as_u16());
        // Monitors ask for these all day.
        if matches!(&*route, "/health" | "/status" | "/metrics" | "/v1/metrics") && !status.is_client_error() {
            tracing::debug!("{method} {route} {}", status.as_u16());
        } else {
            tracing::info!("{method} {route} {}", status.as_u16());
        }
        return response;
    }
    let arrived = Instant::now();
    let caller = state.settings.keys.identify(request.headers());
    let id = state.activity.begin(arrived, caller, route);
    let tracker = Arc::new(RequestTracker { state: state.0, id, label, arrived });
    request.extensions_mut().insert(tracker.clone());
    let mut response = next.run(request).await;
    response.headers_mut().insert("x-request-id", id.into());
    tracker.update(|stats| _ = stats.status.get_or_insert(response.status().as_u16()));
    response
}

impl RequestTracker {
    fn update(&self, change: impl FnOnce(&mut RequestStats)) {
        self.state.activity.update(self.id, change);
    }

    pub fn queued(&self, prompt_tokens: usize) {
        self.update(|stats| {
            stats.state = "queued";
            stats.prompt_tokens = prompt_tokens;
        });
    }

    /// Records that a request which generates nothing has its result.
    pub fn answered(&self) {
        self.update(|stats| {
            stats.state = "answered";
            stats.prefilled_tokens = stats.prompt_tokens;
        });
    }

    /// Records a failure, with the status that the response would have had if the failure had been known in time.
    pub fn failed(&self, status: u16) {
        self.update(|stats| {
            stats.state = "failed";
            stats.status = Some(status);
        });
    }

    /// Updates the statistics and the metrics with one event of one choice.
    pub fn record(&self, event: &Event, progress: &mut ChoiceProgress) {
        let metrics = &self.state.metrics;
        let seconds = self.arrived.elapsed().as_secs_f64();
        self.update(|stats| match event {
            &Event::Prefill { done, .. } => {
                if progress.prefilled.is_none() {
                    metrics.queued.observe(seconds);
                    stats.cached_tokens += done;
                }
                let before = progress.prefilled.replace(done).unwrap_or(0);
                stats.prefilled_tokens += done.saturating_sub(before);
                stats.state = "prefill";
            }
            Event::Token(_) => {
                match progress.last_token.replace(Instant::now()) {
                    Some(last) => metrics.between_tokens.observe(last.elapsed().as_secs_f64()),
                    None => metrics.first_token.observe(seconds),
                }
                stats.first_token_seconds.get_or_insert(seconds);
                stats.state = "decode";
                stats.prefilled_tokens = stats.prompt_tokens;
                stats.generated_tokens += 1;
            }
            Event::Finished(reply) => {
                stats.drafted += reply.drafted;
                stats.accepted += reply.accepted;
                stats.state = match reply.finish {
                    Finish::Stop if reply.calls.is_empty() => "stop",
                    Finish::Stop => "tool_calls",
                    _ => "length",
                };
            }
            _ => {}
        });
    }
}

impl Drop for RequestTracker {
    fn drop(&mut self) {
        let State { activity, metrics, .. } = &*self.state;
        let Some(mut stats) = activity.remove(self.id) else { return };
        stats.seconds = self.arrived.elapsed().as_secs_f64();
        if stats.status.is_none() || matches!(stats.state, "queued" | "prefill" | "decode") {
            stats.state = "left";
            stats.status = Some(CLIENT_CLOSED_REQUEST);
        } else if stats.state == "received" {
            stats.state = if matches!(stats.status, Some(..400)) { "answered" } else { "refused" };
        }
        let RequestStats {
            id,
            route,
            state,
            prompt_tokens,
            cached_tokens,
            generated_tokens,
            drafted,
            accepted,
            seconds,
            ..
        } = &stats;
        let status = stats.status.unwrap_or(CLIENT_CLOSED_REQUEST);
        let mut details = String::new();
        if *prompt_tokens > 0 {
            metrics.duration.observe(*seconds);
            details = format!(
                " prompt={prompt_tokens} cached={cached_tokens} generated={generated_tokens} drafts={accepted}/{drafted}"
            );
            details.extend(stats.first_token_seconds.map(|seconds| format!(" first_token={seconds:.3}s")));
        }
        tracing::info!("POST {route} {status} id={id} end={state}{details} time={seconds:.3}s");
        metrics.count(&self.label, status);

        activity.record_ended(stats);
    }
}
