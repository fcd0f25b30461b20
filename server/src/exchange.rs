//! Carries a request from the model's queue to the end of its reply.
//!
//! A reply is encoded the same way whether or not it is streamed, so the two cannot differ. Dropping an exchange, as
//! happens when its client leaves, cancels its generations. The model never waits for a client, so what a slow one has
//! not yet read counts against the memory budget.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures::stream::{self, BoxStream, SelectAll};
use futures::{FutureExt, StreamExt, TryFutureExt};
use serde_json::Value;
use tensorweld_runtime::{Error, Event, Generation};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::api::retrieval::{self, Retrieval};
use crate::api::{Encoder, SseFrames, responses};
use crate::api_error::{ApiError, CONTEXT_OVERFLOW, Protocol, Result};
use crate::budget::{Account, SizeClass};
use crate::field::Field;
use crate::job::Job;
use crate::keys::Caller;
use crate::observe::{ChoiceProgress, RequestTracker};
use crate::preparation::{CancelOnDrop, Claim, Preparation, charge_replies};
use crate::state::{Phase, State};
use crate::target::Target;

/// Events that are ready are encoded and sent together, up to this many.
const MAX_EVENTS_PER_WRITE: usize = 256;
/// The reply to a request that holds more memory is encoded away from the thread that serves the sockets.
const MAX_INLINE_BYTES: usize = 1 << 20;
/// A stream whose client is less far behind than this is never ended for lack of memory.
const MIN_UNREAD_BYTES: usize = 256 << 10;

/// Reads one route's body into a job, and makes the encoder for its reply.
pub type ReadRequest = fn(&Field, &Target, Caller) -> Result<(Job, Box<dyn Encoder>)>;
/// Answers a body without running the model, as counting tokens does.
pub type AnswerRequest = fn(&Field, &Target, &Account) -> Result<Value>;

/// Reads a body, and queues its embeddings or relevance scores.
pub type StartRetrieval = fn(&Field, &Target, &Account) -> Result<Retrieval>;

/// Handles a request for embeddings or relevance scores.
pub async fn retrieve(state: Arc<State>, request: Request, start: StartRetrieval) -> Response {
    let tracker = request.extensions().get::<Arc<RequestTracker>>().expect("every POST is observed").clone();
    let replying = async {
        let (mut preparation, body) = Preparation::begin(&state, request).await?;
        let target = preparation.target(&body).await?;
        let shared_target = target.clone();
        let starting = preparation
            .run(SizeClass::Light, move |_, account| start(&Field::named(&body, ""), &shared_target, account));
        let Retrieval { tokens, field, reply } = starting.await?;
        let claim = preparation.into_claim();
        tracker.queued(tokens);

        let computing = reply.map_err(|error| {
            if let Error::Lost(why) = &error {
                state.fail(why.clone());
            }
            retrieval::api_error(&error, field)
        });
        let write = state.unless_stopping(computing).await;
        let write = write.inspect_err(|api_error| tracker.failed(api_error.status.as_u16()))?;
        let is_large = claim.account.bytes() > MAX_INLINE_BYTES;
        let text = if is_large { state.workers.writing.acquire().await.run(write).await? } else { write() };
        tracker.answered();
        Ok(json_response(text, claim))
    };
    replying.await.unwrap_or_else(|api_error: ApiError| api_error.response(Protocol::OpenAi))
}

/// Handles a request that needs only the tokenizer and the template.
pub async fn answer(state: Arc<State>, request: Request, answerer: AnswerRequest) -> Response {
    let protocol = Protocol::of(request.uri().path());
    let answering = async {
        let (mut preparation, body) = Preparation::begin(&state, request).await?;
        let target = preparation.target(&body).await?;
        let stage = move |_: &_, account: &_| Ok(answerer(&Field::named(&body, ""), &target, account)?.to_string());
        let text = preparation.run(SizeClass::Light, stage).await?;
        Ok(json_response(text, preparation.claim))
    };
    answering.await.unwrap_or_else(|api_error: ApiError| api_error.response(protocol))
}

/// Handles a request that generates, with a stream or with one JSON object.
pub async fn generate(state: Arc<State>, request: Request, read: ReadRequest) -> Response {
    let protocol = Protocol::of(request.uri().path());
    let replying = async {
        let exchange = Exchange::open(state, request, read).await?;
        if exchange.is_streamed { Ok(exchange.into_stream()) } else { exchange.into_json().await }
    };
    replying.await.unwrap_or_else(|api_error| api_error.response(protocol))
}

/// A JSON response that stays in its request's account until it has been sent.
fn json_response(text: String, claim: Arc<Claim>) -> Response {
    struct Claimed {
        text: String,
        _claim: Arc<Claim>,
    }
    impl AsRef<[u8]> for Claimed {
        fn as_ref(&self) -> &[u8] {
            self.text.as_bytes()
        }
    }
    claim.account.overdraw(text.len().saturating_sub(claim.account.bytes()));
    ([(header::CONTENT_TYPE, "application/json")], Bytes::from_owner(Claimed { text, _claim: claim })).into_response()
}

/// Something to tell the client.
enum Update {
    /// An event of the choice with this index.
    Event(usize, Event),
    /// Nothing has happened for as long as a stream may stay silent.
    KeepAlive,
    /// Every choice has finished.
    End,
    Failure(ApiError),
}

/// An encoder, with what it has written.
struct ReplyWriter {
    encoder: Box<dyn Encoder>,
    frames: SseFrames,
    /// The whole reply, once it has ended.
    outcome: Option<Result<String>>,
}

impl ReplyWriter {
    fn write(&mut self, update: Update) {
        match update {
            Update::Event(choice, event) => self.encoder.event(choice, event, &mut self.frames),
            Update::KeepAlive => self.encoder.keep_alive(&mut self.frames),
            Update::End => self.outcome = Some(Ok(self.encoder.close(&mut self.frames))),
            Update::Failure(api_error) => {
                self.encoder.fail(&api_error, &mut self.frames);
                self.outcome = Some(Err(api_error));
            }
        }
    }
}

/// A request whose replies are queued or running.
struct Exchange {
    state: Arc<State>,
    tracker: Arc<RequestTracker>,
    claim: Arc<Claim>,
    _cancel_on_drop: CancelOnDrop,
    /// The field that the prompt came in.
    field: &'static str,
    is_streamed: bool,
    /// The memory that the encoder takes for each log-probability.
    score_bytes: usize,
    /// The encoder and its output. It is `None` while a worker thread has it.
    writer: Option<ReplyWriter>,
    events: SelectAll<BoxStream<'static, (usize, tensorweld_runtime::Result<Event>)>>,
    progress: Vec<ChoiceProgress>,
    /// When the stream will have been silent for too long.
    keep_alive: Instant,
    /// The bytes of the stream that its client has not taken.
    unread: Arc<AtomicUsize>,
    /// Keeps the model in memory. It comes last, so that the generations are dropped before it.
    _target: Arc<Target>,
}

impl Exchange {
    /// Prepares a request, and puts its replies in the model's queue.
    async fn open(state: Arc<State>, request: Request, read: ReadRequest) -> Result<Self> {
        let tracker = request.extensions().get::<Arc<RequestTracker>>().expect("every POST is observed").clone();
        let caller = *request.extensions().get::<Caller>().expect("the guard has found its key");
        let (mut preparation, body) = Preparation::begin(&state, request).await?;
        let charging_history = preparation.run(SizeClass::Light, move |state, account| {
            account.take(2 * responses::recalled_bytes(&body, state, caller), "its stored history").map(|()| body)
        });
        let body = charging_history.await?;
        let target = preparation.target(&body).await?;
        let shared_target = target.clone();
        let reading = preparation.run(SizeClass::Light, move |_, account| {
            shared_target.check_generates()?;
            let (job, encoder) = read(&Field::named(&body, ""), &shared_target, caller)?;
            check_scores(&job, encoder.score_bytes(), &shared_target)?;
            let size_class = charge_replies(&job, shared_target.model().context(), account)?;
            Ok((size_class, job, encoder))
        });
        let (size_class, mut job, encoder) = reading.await?;

        let cancel_on_drop = CancelOnDrop::default();
        job.options.group = Some(cancel_on_drop.0.clone());
        if !state.settings.shares_cache {
            job.options.cache_salt = caller.cache_salt(&job.options.cache_salt);
        }
        let Job { field, is_streamed, .. } = job;
        let score_bytes = encoder.score_bytes();
        let shared_target = target.clone();
        let starting = preparation.run(size_class, move |_, _| start(&job, encoder, &shared_target));
        let (generations, writer) = starting.await?;

        match &writer.outcome {
            Some(Err(api_error)) => tracker.failed(api_error.status.as_u16()),
            _ => tracker.queued(generations.iter().map(|generation| generation.prompt().len()).sum()),
        }
        let progress = vec![ChoiceProgress::default(); generations.len()];
        let numbered = generations.into_iter().enumerate();
        Ok(Self {
            keep_alive: Instant::now() + state.settings.keep_alive,
            state,
            tracker,
            claim: preparation.claim,
            _cancel_on_drop: cancel_on_drop,
            field,
            is_streamed,
            score_bytes,
            writer: Some(writer),
            events: numbered
                .map(|(choice, generation)| generation.into_stream().map(move |event| (choice, event)).boxed())
                .collect(),
            progress,
            unread: Arc::default(),
            _target: target,
        })
    }

    async fn into_json(mut self) -> Result<Response> {
        loop {
            if let Some(outcome) = self.writer().outcome.take() {
                return Ok(json_response(outcome?, self.claim.clone()));
            }
            self.advance().await?;
        }
    }

    fn into_stream(mut self) -> Response {
        let (sender, mut receiver) = mpsc::unbounded_channel::<String>();
        let claim = self.claim.clone();
        let tracker = self.tracker.clone();
        let unread = self.unread.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                _ = self.send_all(&sender) => {}
            }
        });
        let chunks = stream::poll_fn(move |task| {
            // The request counts as active until its client has the last chunk.
            let _active = &tracker;
            let chunk = std::task::ready!(receiver.poll_recv(task));
            let bytes = chunk.as_ref().map_or(0, String::len);
            unread.fetch_sub(bytes, Relaxed);
            claim.account.give_back(bytes);
            chunk.into()
        });
        // The last header keeps nginx from holding events back.
        let headers =
            [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
        (headers, Body::from_stream(chunks.map(Ok::<_, Infallible>))).into_response()
    }

    /// Sends the stream's chunks until it ends. A client that falls too far behind gets an error.
    async fn send_all(&mut self, sender: &mpsc::UnboundedSender<String>) -> Result<()> {
        loop {
            let has_ended = self.writer().outcome.is_some();
            if let Some(chunk) = self.writer().frames.take() {
                self.claim.account.overdraw(chunk.len());
                let is_behind = self.unread.fetch_add(chunk.len(), Relaxed) > MIN_UNREAD_BYTES;
                // If nobody receives it, this future is about to be dropped.
                let _ = sender.send(chunk);
                self.keep_alive = Instant::now() + self.state.settings.keep_alive;
                if is_behind
                    && !has_ended
                    && let Err(api_error) = self.claim.account.grow(0, "the events that its client has not read")
                {
                    let failure = self.fail(api_error);
                    self.write(vec![failure]).await?;
                    continue;
                }
            }
            if has_ended {
                return Ok(());
            }
            self.advance().await?;
        }
    }

    fn writer(&mut self) -> &mut ReplyWriter {
        self.writer.as_mut().expect("no write is under way")
    }

    /// Waits for an update, and encodes it with all others that are ready.
    async fn advance(&mut self) -> Result<()> {
        // A model that is quicker than this loop must not keep other connections waiting.
        tokio::task::yield_now().await;
        let first = tokio::select! {
            biased;
            () = self.state.reaches(Phase::Stopping) => self.fail(self.state.unavailable()),
            () = sleep_until(self.keep_alive), if self.is_streamed => {
                self.keep_alive = Instant::now() + self.state.settings.keep_alive;
                Update::KeepAlive
            }
            event = self.events.next() => self.on_event(event),
        };
        let mut updates = vec![first];
        while updates.len() < MAX_EVENTS_PER_WRITE
            && matches!(updates.last(), Some(Update::Event(..) | Update::KeepAlive))
            && let Some(event) = self.events.next().now_or_never()
        {
            updates.push(self.on_event(event));
        }
        self.write(updates).await
    }

    fn on_event(&mut self, event: Option<(usize, tensorweld_runtime::Result<Event>)>) -> Update {
        match event {
            Some((choice, Ok(event))) => {
                if let Event::Score(score) | Event::PromptScore(score) = &event {
                    let bytes = self.score_bytes * (1 + score.likeliest.len());
                    if let Err(api_error) = self.claim.account.grow(bytes, "its log-probabilities") {
                        return self.fail(api_error);
                    }
                }
                self.tracker.record(&event, &mut self.progress[choice]);
                Update::Event(choice, event)
            }
            Some((_, Err(error))) => {
                if let Error::Lost(why) = &error {
                    self.state.fail(why.clone());
                }
                self.fail(ApiError::from_model(&error, self.field))
            }
            None => Update::End,
        }
    }

    fn fail(&mut self, api_error: ApiError) -> Update {
        self.events.clear();
        self.tracker.failed(api_error.status.as_u16());
        Update::Failure(api_error)
    }

    fn is_large(&self) -> bool {
        self.claim.account.bytes() > MAX_INLINE_BYTES
    }

    async fn write(&mut self, updates: Vec<Update>) -> Result<()> {
        let mut writer = self.writer.take().expect("no write is under way");
        let work = move || {
            for update in updates {
                writer.write(update);
            }
            writer
        };
        self.writer =
            Some(if self.is_large() { self.state.workers.writing.acquire().await.run(work).await? } else { work() });
        Ok(())
    }
}

impl Drop for Exchange {
    /// Frees a large reply on another thread, since even that takes a while.
    fn drop(&mut self) {
        if let Some(writer) = self.writer.take().filter(|_| self.is_large()) {
            tokio::task::spawn_blocking(move || drop(writer));
        }
    }
}

/// Starts a job's replies, and writes the events that open its stream.
fn start(job: &Job, encoder: Box<dyn Encoder>, target: &Target) -> Result<(Vec<Generation>, ReplyWriter)> {
    let mut writer = ReplyWriter { encoder, frames: SseFrames::new(job.is_streamed), outcome: None };
    target.state.ready()?;
    match job.start(target.model()) {
        Ok(generations) => {
            writer.encoder.open(&generations, &mut writer.frames);
            Ok((generations, writer))
        }
        Err(api_error)
            if job.is_streamed && api_error.code == Some(CONTEXT_OVERFLOW) && writer.encoder.streams_overflow() =>
        {
            writer.encoder.open(&[], &mut writer.frames);
            writer.write(Update::Failure(api_error));
            Ok((Vec::new(), writer))
        }
        Err(api_error) => Err(api_error),
    }
}

/// Refuses at once several replies whose log-probabilities would not fit if they ran to their limit. Without a limit
/// below the context, or for one reply, it is only the reply that they really have that must fit.
fn check_scores(job: &Job, score_bytes: usize, target: &Target) -> Result<()> {
    let replies = job.inputs.len() * job.choices;
    let context = target.model().context();
    let tokens = job.options.max_tokens.filter(|&tokens| tokens < context && replies > 1);
    let Some((tokens, alternatives)) = tokens.zip(job.options.scores) else { return Ok(()) };
    let scores = replies.saturating_mul(tokens).saturating_mul(1 + alternatives);
    let limit = target.state.budget.largest() / score_bytes;
    if scores > limit {
        return Err(ApiError::invalid(format!(
            "{replies} replies of {tokens} tokens have {scores} log-probabilities with their alternatives, and the \
             limit is {limit}; ask for fewer"
        ))
        .with_param("n"));
    }
    Ok(())
}
