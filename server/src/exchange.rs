//! Carries a request from its body to the end of its reply.
//!
//! A reply is encoded the same way whether or not it is streamed, so the two cannot differ. Dropping an exchange, as
//! happens when its client leaves, cancels its generations.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures::stream::{self, BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use serde_json::Value;
use tensorweld_runtime::{Error, Event};
use tokio::time::{Instant, sleep_until, timeout};

use crate::activity::{Entry, Progress};
use crate::api::{Encoder, Frames};
use crate::field::Field;
use crate::job::Job;
use crate::keys::Caller;
use crate::refusal::{OVERFLOW, Protocol, Refusal, Result};
use crate::state::{Phase, State};

/// A parsed value takes up to a hundred bytes, however short its text.
const MOST_VALUES: usize = 4 << 20;
const BODY_TIME: Duration = Duration::from_secs(300);
const DISCARD_TIME: Duration = Duration::from_secs(5);
/// Events that are ready go out together, up to about this much.
const CHUNK_BYTES: usize = 16 << 10;

/// Reads one route's body.
pub type Reader = fn(&Field, &Arc<State>, Caller) -> Result<(Job, Box<dyn Encoder>)>;

/// Reads the rest of a body that is refused. A client that is still sending would see a reset, and not the reason.
pub async fn discard(body: Body) {
    let rest = body.into_data_stream().take_while(|chunk| std::future::ready(chunk.is_ok()));
    let _ = timeout(DISCARD_TIME, rest.count()).await;
}

async fn receive(body: Body, limit: usize) -> Result<Vec<u8>> {
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        bytes.extend_from_slice(&chunk.map_err(|why| Refusal::invalid(format!("cannot read the body: {why}")))?);
        if bytes.len() > limit {
            drop(bytes);
            discard(Body::from_stream(chunks)).await;
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is larger than {limit} bytes")));
        }
    }
    Ok(bytes)
}

fn parse(bytes: &[u8]) -> Result<Value> {
    if bytes.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count() > MOST_VALUES {
        let message = format!("the body has more than {MOST_VALUES} commas and brackets");
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(Refusal::invalid("the body must be a JSON object")),
        Err(why) => Err(Refusal::invalid(format!("the body is not valid JSON of at most 127 levels: {why}"))),
    }
}

/// Reads the body, and works on it away from the thread that serves the sockets.
pub async fn prepare<T: Send + 'static>(
    state: &Arc<State>,
    request: Request,
    work: impl FnOnce(&Field, &Arc<State>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let bytes = timeout(BODY_TIME, receive(request.into_body(), state.settings.body_bytes)).await;
    let bytes = bytes.map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive"))??;
    state.ready()?;
    let (permit, state) = (state.preparing.clone().acquire_owned().await, state.clone());
    let outcome = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        work(&Field::named(&parse(&bytes)?, ""), &state)
    });
    outcome.await.map_err(|_| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "reading the request has panicked"))?
}

pub async fn generate(state: Arc<State>, request: Request, read: Reader) -> Response {
    let protocol = Protocol::of(request.uri().path());
    let entry = request.extensions().get::<Arc<Entry>>().expect("every POST is observed").clone();
    let caller = *request.extensions().get::<Caller>().expect("the guard has found its key");
    let prepared = prepare(&state, request, move |body, state| {
        let (mut job, encoder) = read(body, state, caller)?;
        if !state.settings.shares_cache {
            job.options.cache_salt = caller.cache_salt(&job.options.cache_salt);
        }
        Ok((job.start(state.ready()?), job.is_streamed, job.field, encoder))
    });
    let (generations, is_streamed, field, encoder) = match prepared.await {
        Ok(prepared) => prepared,
        Err(refusal) => return refusal.response(protocol),
    };
    let frames = Frames::new(is_streamed);
    let mut exchange = Exchange {
        state,
        entry,
        field,
        encoder,
        frames,
        events: SelectAll::new(),
        progress: Vec::new(),
        outcome: None,
    };
    match generations {
        Ok(generations) => {
            exchange.entry.queued(generations.iter().map(|generation| generation.prompt().len()).sum());
            exchange.encoder.open(&generations, &mut exchange.frames);
            exchange.progress.resize(generations.len(), Progress::default());
            let numbered = generations.into_iter().enumerate();
            exchange.events.extend(numbered.map(|(at, it)| it.into_stream().map(move |event| (at, event)).boxed()));
        }
        Err(refusal) if is_streamed && refusal.code == Some(OVERFLOW) && exchange.encoder.streams_overflow() => {
            exchange.encoder.open(&[], &mut exchange.frames);
            exchange.fail(refusal);
        }
        Err(refusal) => return refusal.response(protocol),
    }
    if is_streamed {
        let chunks = stream::unfold(exchange, |mut exchange| async {
            Some((Ok::<_, Infallible>(exchange.chunk().await?), exchange))
        });
        // The last header keeps nginx from holding events back.
        let headers =
            [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
        return (headers, Body::from_stream(chunks)).into_response();
    }
    while exchange.chunk().await.is_some() {}
    match exchange.outcome.take().expect("the last chunk settles it") {
        Ok(body) => Json(body).into_response(),
        Err(refusal) => refusal.response(protocol),
    }
}

/// An event of the choice with this index.
type News = (usize, tensorweld_runtime::Result<Event>);

struct Exchange {
    state: Arc<State>,
    entry: Arc<Entry>,
    field: &'static str,
    encoder: Box<dyn Encoder>,
    frames: Frames,
    events: SelectAll<BoxStream<'static, News>>,
    progress: Vec<Progress>,
    /// The whole reply, once it has ended.
    outcome: Option<Result<Value>>,
}

impl Exchange {
    /// The next bytes of the stream, or `None` after the last.
    async fn chunk(&mut self) -> Option<String> {
        let mut deadline = Instant::now() + self.state.settings.keep_alive;
        while self.frames.len() == 0 && self.outcome.is_none() {
            tokio::select! {
                biased;
                news = self.events.next() => self.hear(news),
                () = self.state.reaches(Phase::Stopping) => self.fail(self.state.unavailable()),
                () = sleep_until(deadline) => {}
            }
            if self.frames.len() == 0 && Instant::now() >= deadline {
                deadline += self.state.settings.keep_alive;
                self.encoder.keep_alive(&mut self.frames);
            }
            // A model that is quicker than this loop must not keep other connections waiting.
            tokio::task::consume_budget().await;
        }
        while self.outcome.is_none()
            && self.frames.len() < CHUNK_BYTES
            && let Some(news) = self.events.next().now_or_never()
        {
            self.hear(news);
        }
        self.frames.take()
    }

    fn hear(&mut self, news: Option<News>) {
        match news {
            Some((choice, Ok(event))) => {
                self.entry.hear(&event, &mut self.progress[choice]);
                self.encoder.event(choice, event, &mut self.frames);
            }
            Some((_, Err(error))) => {
                if let Error::Lost(why) = &error {
                    self.state.fail(why.clone());
                }
                self.fail(Refusal::from_model(&error, self.field));
            }
            None => self.outcome = Some(Ok(self.encoder.close(&mut self.frames))),
        }
    }

    fn fail(&mut self, refusal: Refusal) {
        self.events.clear();
        self.entry.failed(refusal.status.as_u16());
        self.encoder.fail(&refusal, &mut self.frames);
        self.outcome = Some(Err(refusal));
    }
}
