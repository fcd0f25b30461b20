//! Follows each request from its arrival to its line in the log. Nothing here holds a request's text.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use axum::extract::{self, MatchedPath, Request};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;
use serde::Serialize;
use tensorweld_runtime::{Event, Finish};
use tokio::sync::Notify;

use crate::keys::Caller;
use crate::state::State;

const MAX_RECENT: usize = 32;
/// The status that nginx logs for a client that has left.
const LEFT: u16 = 499;

/// What is known of a request. Counts are sums over its choices.
#[derive(Clone, Default, Serialize)]
pub struct Facts {
    /// `None` if it had no valid key.
    #[serde(skip)]
    caller: Option<Caller>,
    id: u64,
    route: String,
    /// `received`, `queued`, `prefill` or `decode`, and at the end why it ended.
    state: &'static str,
    status: Option<u16>,
    prompt_tokens: usize,
    cached_tokens: usize,
    read_tokens: usize,
    generated_tokens: usize,
    drafted: usize,
    accepted: usize,
    seconds: f64,
    first_token_seconds: Option<f64>,
}

/// The requests with a body that are under way, and the last that ended.
#[derive(Default)]
pub struct Activity {
    issued: AtomicU64,
    active: Mutex<BTreeMap<u64, (Instant, Facts)>>,
    recent: Mutex<VecDeque<Facts>>,
    ended: Notify,
}

impl Activity {
    pub fn count(&self) -> usize {
        self.active.lock().len()
    }

    pub async fn idle(&self) {
        while self.count() > 0 {
            self.ended.notified().await;
        }
    }

    /// One caller's active and recent requests.
    pub fn snapshot(&self, caller: Caller) -> (Vec<Facts>, Vec<Facts>) {
        let is_own = |facts: &Facts| facts.caller == Some(caller);
        let now =
            |(arrived, facts): &(Instant, Facts)| Facts { seconds: arrived.elapsed().as_secs_f64(), ..facts.clone() };
        let active = self.active.lock().values().map(now).filter(is_own).collect();
        (active, self.recent.lock().iter().filter(|facts| is_own(facts)).cloned().collect())
    }
}

/// A request's place among the active ones. A stream keeps it after the handler has returned.
pub struct Entry {
    state: Arc<State>,
    id: u64,
    arrived: Instant,
}

/// How far one choice has got.
#[derive(Clone, Default)]
pub struct Progress {
    read: Option<usize>,
    last_token: Option<Instant>,
}

pub async fn observe(state: extract::State<Arc<State>>, mut request: Request, next: Next) -> Response {
    // Other paths are the client's own text, and have no bound.
    let route = request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    if request.method() != Method::POST {
        let (method, response) = (request.method().clone(), next.run(request).await);
        let status = response.status();
        state.metrics.count(&route, status.as_u16());
        // Monitors ask for these all day.
        if matches!(&*route, "/health" | "/status" | "/metrics" | "/v1/metrics") && !status.is_client_error() {
            tracing::debug!("{method} {route} {}", status.as_u16());
        } else {
            tracing::info!("{method} {route} {}", status.as_u16());
        }
        return response;
    }
    let (id, arrived) = (state.activity.issued.fetch_add(1, Ordering::Relaxed) + 1, Instant::now());
    let caller = state.settings.keys.identify(request.headers());
    let facts = Facts { caller, id, route, state: "received", ..Facts::default() };
    state.activity.active.lock().insert(id, (arrived, facts));
    let entry = Arc::new(Entry { state: state.0, id, arrived });
    request.extensions_mut().insert(entry.clone());
    let mut response = next.run(request).await;
    response.headers_mut().insert("x-request-id", id.into());
    entry.update(|facts| _ = facts.status.get_or_insert(response.status().as_u16()));
    response
}

impl Entry {
    fn update(&self, change: impl FnOnce(&mut Facts)) {
        change(&mut self.state.activity.active.lock().get_mut(&self.id).expect("it is there until it is dropped").1);
    }

    pub fn queued(&self, prompt_tokens: usize) {
        self.update(|facts| (facts.state, facts.prompt_tokens) = ("queued", prompt_tokens));
    }

    /// With the status that it would have had, if that was known in time.
    pub fn failed(&self, status: u16) {
        self.update(|facts| (facts.state, facts.status) = ("failed", Some(status)));
    }

    pub fn hear(&self, event: &Event, progress: &mut Progress) {
        let (metrics, seconds) = (&self.state.metrics, self.arrived.elapsed().as_secs_f64());
        self.update(|facts| match event {
            &Event::Prefill { done, .. } => {
                if progress.read.is_none() {
                    metrics.queued.observe(seconds);
                    facts.cached_tokens += done;
                }
                facts.read_tokens += done.saturating_sub(progress.read.replace(done).unwrap_or(0));
                facts.state = "prefill";
            }
            Event::Token(_) => {
                match progress.last_token.replace(Instant::now()) {
                    Some(last) => metrics.between_tokens.observe(last.elapsed().as_secs_f64()),
                    None => metrics.first_token.observe(seconds),
                }
                facts.first_token_seconds.get_or_insert(seconds);
                (facts.state, facts.read_tokens) = ("decode", facts.prompt_tokens);
                facts.generated_tokens += 1;
            }
            Event::Finished(reply) => {
                (facts.drafted, facts.accepted) = (facts.drafted + reply.drafted, facts.accepted + reply.accepted);
                facts.state = match reply.finish {
                    Finish::Stop if reply.calls.is_empty() => "stop",
                    Finish::Stop => "tool_calls",
                    _ => "length",
                };
            }
            _ => {}
        });
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let State { activity, metrics, .. } = &*self.state;
        let Some((_, mut facts)) = activity.active.lock().remove(&self.id) else { return };
        facts.seconds = self.arrived.elapsed().as_secs_f64();
        (facts.state, facts.status) = match (facts.state, facts.status) {
            (_, None) | ("queued" | "prefill" | "decode", _) => ("left", Some(LEFT)),
            ("received", Some(..400)) => ("answered", facts.status),
            ("received", _) => ("refused", facts.status),
            ended => ended,
        };
        let Facts {
            id, route, state, prompt_tokens, cached_tokens, generated_tokens, drafted, accepted, seconds, ..
        } = &facts;
        let (status, mut details) = (facts.status.unwrap_or(LEFT), String::new());
        if *prompt_tokens > 0 {
            metrics.duration.observe(*seconds);
            details = format!(
                " prompt={prompt_tokens} cached={cached_tokens} generated={generated_tokens} drafts={accepted}/{drafted}"
            );
            details.extend(facts.first_token_seconds.map(|seconds| format!(" first_token={seconds:.3}s")));
        }
        tracing::info!("POST {route} {status} id={id} end={state}{details} time={seconds:.3}s");
        metrics.count(route, status);

        let mut recent = activity.recent.lock();
        recent.push_front(facts);
        recent.truncate(MAX_RECENT);
        activity.ended.notify_one();
    }
}
