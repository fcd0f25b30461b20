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
use futures::{FutureExt, StreamExt};
use serde_json::Value;
use tensorweld_runtime::{Error, Event, Generation};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::activity::{Entry, Progress};
use crate::api::{Encoder, Frames, responses};
use crate::budget::Weight;
use crate::field::Field;
use crate::job::Job;
use crate::keys::Caller;
use crate::preparation::{Claim, Interest, Preparation, charge_replies};
use crate::refusal::{OVERFLOW, Protocol, Refusal, Result};
use crate::state::{Phase, State};

/// Events that are ready are encoded and sent together, up to this many.
const MAX_BATCH: usize = 256;
/// The reply to a request that holds more memory is encoded away from the thread that serves the sockets.
const MAX_INLINE_BYTES: usize = 1 << 20;
/// A stream whose client is less far behind than this is never ended for lack of memory.
const MIN_UNREAD_BYTES: usize = 256 << 10;

/// Reads one route's body.
pub type Reader = fn(&Field, &Arc<State>, Caller) -> Result<(Job, Box<dyn Encoder>)>;
/// Answers a body without the model.
pub type Answerer = fn(&Field, &Arc<State>) -> Result<Value>;

pub async fn answer(state: Arc<State>, request: Request, answerer: Answerer) -> Response {
    let protocol = Protocol::of(request.uri().path());
    let answering = async {
        let (mut preparation, body) = Preparation::begin(&state, request).await?;
        let stage = move |state: &_, _: &_| Ok(answerer(&Field::named(&body, ""), state)?.to_string());
        let text = preparation.run(Weight::Light, stage).await?;
        Ok(whole(text, preparation.claim))
    };
    answering.await.unwrap_or_else(|refusal: Refusal| refusal.response(protocol))
}

pub async fn generate(state: Arc<State>, request: Request, read: Reader) -> Response {
    let protocol = Protocol::of(request.uri().path());
    let replying = async {
        let exchange = Exchange::open(state, request, read).await?;
        if exchange.is_streamed { Ok(exchange.streamed()) } else { exchange.whole().await }
    };
    replying.await.unwrap_or_else(|refusal| refusal.response(protocol))
}

/// A JSON response that stays in its request's account until it has been sent.
fn whole(text: String, claim: Arc<Claim>) -> Response {
    struct Claimed(String, #[expect(dead_code, reason = "it is held until the text is dropped")] Arc<Claim>);
    impl AsRef<[u8]> for Claimed {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }
    claim.account.overdraw(text.len().saturating_sub(claim.account.bytes()));
    ([(header::CONTENT_TYPE, "application/json")], Bytes::from_owner(Claimed(text, claim))).into_response()
}

/// Something to tell the client.
enum News {
    /// An event of the choice with this index.
    Event(usize, Event),
    Silence,
    End,
    Failure(Refusal),
}

/// An encoder, with what it has written.
struct Writer {
    encoder: Box<dyn Encoder>,
    frames: Frames,
    /// The whole reply, once it has ended.
    outcome: Option<Result<String>>,
}

impl Writer {
    fn write(&mut self, news: News) {
        match news {
            News::Event(choice, event) => self.encoder.event(choice, event, &mut self.frames),
            News::Silence => self.encoder.keep_alive(&mut self.frames),
            News::End => self.outcome = Some(Ok(self.encoder.close(&mut self.frames))),
            News::Failure(refusal) => {
                self.encoder.fail(&refusal, &mut self.frames);
                self.outcome = Some(Err(refusal));
            }
        }
    }
}

struct Exchange {
    state: Arc<State>,
    entry: Arc<Entry>,
    claim: Arc<Claim>,
    _interest: Interest,
    /// The field that the prompt came in.
    field: &'static str,
    is_streamed: bool,
    /// What the encoder takes for each log-probability.
    score_bytes: usize,
    /// `None` while another thread has it.
    writer: Option<Writer>,
    events: SelectAll<BoxStream<'static, (usize, tensorweld_runtime::Result<Event>)>>,
    progress: Vec<Progress>,
    /// When the stream will have been silent for too long.
    keep_alive: Instant,
    /// The bytes of the stream that its client has not taken.
    unread: Arc<AtomicUsize>,
}

impl Exchange {
    /// Prepares a request, and puts its replies in the model's queue.
    async fn open(state: Arc<State>, request: Request, read: Reader) -> Result<Self> {
        let entry = request.extensions().get::<Arc<Entry>>().expect("every POST is observed").clone();
        let caller = *request.extensions().get::<Caller>().expect("the guard has found its key");
        let (mut preparation, body) = Preparation::begin(&state, request).await?;
        let weighing = preparation.run(Weight::Light, move |state, account| {
            account.take(2 * responses::recalled_bytes(&body, state, caller), "its stored history").map(|()| body)
        });
        let body = weighing.await?;
        let reading = preparation.run(Weight::Light, move |state, account| {
            let (job, encoder) = read(&Field::named(&body, ""), state, caller)?;
            check_scores(&job, encoder.score_bytes(), state)?;
            Ok((charge_replies(&job, state.ready()?.context(), account)?, job, encoder))
        });
        let (weight, mut job, encoder) = reading.await?;

        let interest = Interest::default();
        job.options.group = Some(interest.0.clone());
        if !state.settings.shares_cache {
            job.options.cache_salt = caller.cache_salt(&job.options.cache_salt);
        }
        let Job { field, is_streamed, .. } = job;
        let score_bytes = encoder.score_bytes();
        let (generations, writer) = preparation.run(weight, move |state, _| start(&job, encoder, state)).await?;

        match &writer.outcome {
            Some(Err(refusal)) => entry.failed(refusal.status.as_u16()),
            _ => entry.queued(generations.iter().map(|generation| generation.prompt().len()).sum()),
        }
        let progress = vec![Progress::default(); generations.len()];
        let numbered = generations.into_iter().enumerate();
        Ok(Self {
            keep_alive: Instant::now() + state.settings.keep_alive,
            state,
            entry,
            claim: preparation.claim,
            _interest: interest,
            field,
            is_streamed,
            score_bytes,
            writer: Some(writer),
            events: numbered.map(|(at, it)| it.into_stream().map(move |event| (at, event)).boxed()).collect(),
            progress,
            unread: Arc::default(),
        })
    }

    async fn whole(mut self) -> Result<Response> {
        loop {
            if let Some(outcome) = self.writer().outcome.take() {
                return Ok(whole(outcome?, self.claim.clone()));
            }
            self.advance().await?;
        }
    }

    fn streamed(mut self) -> Response {
        let (sender, mut receiver) = mpsc::unbounded_channel::<String>();
        let claim = self.claim.clone();
        let entry = self.entry.clone();
        let unread = self.unread.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                _ = self.send_all(&sender) => {}
            }
        });
        let chunks = stream::poll_fn(move |task| {
            // The request counts as active until its client has the last chunk.
            let _active = &entry;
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
                    && let Err(refusal) = self.claim.account.grow(0, "the events that its client has not read")
                {
                    let failure = self.fail(refusal);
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

    fn writer(&mut self) -> &mut Writer {
        self.writer.as_mut().expect("no write is under way")
    }

    /// Waits for news, and writes all that there is.
    async fn advance(&mut self) -> Result<()> {
        // A model that is quicker than this loop must not keep other connections waiting.
        tokio::task::yield_now().await;
        let first = tokio::select! {
            biased;
            () = self.state.reaches(Phase::Stopping) => self.fail(self.state.unavailable()),
            () = sleep_until(self.keep_alive), if self.is_streamed => {
                self.keep_alive = Instant::now() + self.state.settings.keep_alive;
                News::Silence
            }
            event = self.events.next() => self.hear(event),
        };
        let mut batch = vec![first];
        while batch.len() < MAX_BATCH
            && matches!(batch.last(), Some(News::Event(..) | News::Silence))
            && let Some(event) = self.events.next().now_or_never()
        {
            batch.push(self.hear(event));
        }
        self.write(batch).await
    }

    fn hear(&mut self, event: Option<(usize, tensorweld_runtime::Result<Event>)>) -> News {
        match event {
            Some((choice, Ok(event))) => {
                if let Event::Score(score) | Event::PromptScore(score) = &event {
                    let bytes = self.score_bytes * (1 + score.likeliest.len());
                    if let Err(refusal) = self.claim.account.grow(bytes, "its log-probabilities") {
                        return self.fail(refusal);
                    }
                }
                self.entry.hear(&event, &mut self.progress[choice]);
                News::Event(choice, event)
            }
            Some((_, Err(error))) => {
                if let Error::Lost(why) = &error {
                    self.state.fail(why.clone());
                }
                self.fail(Refusal::from_model(&error, self.field))
            }
            None => News::End,
        }
    }

    fn fail(&mut self, refusal: Refusal) -> News {
        self.events.clear();
        self.entry.failed(refusal.status.as_u16());
        News::Failure(refusal)
    }

    fn is_large(&self) -> bool {
        self.claim.account.bytes() > MAX_INLINE_BYTES
    }

    async fn write(&mut self, batch: Vec<News>) -> Result<()> {
        let mut writer = self.writer.take().expect("no write is under way");
        let work = move || {
            batch.into_iter().for_each(|news| writer.write(news));
            writer
        };
        self.writer =
            Some(if self.is_large() { self.state.lanes.writing.turn().await.run(work).await? } else { work() });
        Ok(())
    }
}

impl Drop for Exchange {
    /// Even freeing a large reply takes a while.
    fn drop(&mut self) {
        if let Some(writer) = self.writer.take().filter(|_| self.is_large()) {
            tokio::task::spawn_blocking(move || drop(writer));
        }
    }
}

/// Starts a job's replies, and writes the events that open its stream.
fn start(job: &Job, encoder: Box<dyn Encoder>, state: &State) -> Result<(Vec<Generation>, Writer)> {
    let mut writer = Writer { encoder, frames: Frames::new(job.is_streamed), outcome: None };
    match job.start(state.ready()?) {
        Ok(generations) => {
            writer.encoder.open(&generations, &mut writer.frames);
            Ok((generations, writer))
        }
        Err(refusal) if job.is_streamed && refusal.code == Some(OVERFLOW) && writer.encoder.streams_overflow() => {
            writer.encoder.open(&[], &mut writer.frames);
            writer.write(News::Failure(refusal));
            Ok((Vec::new(), writer))
        }
        Err(refusal) => Err(refusal),
    }
}

/// Refuses at once several replies whose log-probabilities would not fit if they ran to their limit. Without a limit
/// below the context, or for one reply, it is only the reply that they really have that must fit.
fn check_scores(job: &Job, score_bytes: usize, state: &State) -> Result<()> {
    let replies = job.inputs.len() * job.choices;
    let context = state.ready()?.context();
    let tokens = job.options.max_tokens.filter(|&tokens| tokens < context && replies > 1);
    let Some((tokens, alternatives)) = tokens.zip(job.options.scores) else { return Ok(()) };
    let scores = replies.saturating_mul(tokens).saturating_mul(1 + alternatives);
    let limit = state.budget.largest() / score_bytes;
    if scores > limit {
        return Err(Refusal::invalid(format!(
            "{replies} replies of {tokens} tokens have {scores} log-probabilities with their alternatives, and the \
             limit is {limit}; ask for fewer"
        ))
        .with_param("n"));
    }
    Ok(())
}
