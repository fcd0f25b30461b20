//! Takes a request from its first byte to the model's queue: parsing, reading, rendering, tokenising, compiling its
//! grammar and decoding its images.
//!
//! Each stage runs in the worker pool for what is known by then of the request's size class. A request is dropped
//! between stages, and between its images and its choices, if its client has left or the server is stopping.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use serde_json::Value;
use tensorweld_runtime::{Group, Message};
use tokio::time::timeout;

use crate::api_error::{ApiError, Result};
use crate::body::{self, Upload};
use crate::budget::{Account, SizeClass};
use crate::connections::{Connection, ServingGuard};
use crate::field::Field;
use crate::job::{Input, Job};
use crate::state::State;
use crate::target::Target;
use crate::workers::WorkerPermit;

/// The time limit of one stage, not counting its wait for a thread.
const MAX_STAGE_TIME: Duration = Duration::from_secs(120);
/// This many requests may wait for a pool, or as many as the model holds if that is more.
const MAX_WAITING: usize = 256;
/// The memory that any request takes, in buffers and futures.
const BASE_BYTES: usize = 16 << 10;
/// The memory that each reply takes for a token of its prompt.
const PROMPT_TOKEN_BYTES: usize = 8;
/// The memory that each reply takes for an entry of `logit_bias`.
const BIAS_BYTES: usize = 48;
/// A request whose images have more pixels together is heavy. A 4K screenshot has 8.3 million.
const MAX_ORDINARY_PIXELS: u64 = 10_000_000;

/// What a request holds from the arrival of its body until its client has the last byte of the reply.
pub struct Claim {
    pub account: Account,
    _connection: ServingGuard,
}

/// Cancels a request's replies, and the work on them, when it is dropped.
#[derive(Default)]
pub struct CancelOnDrop(pub Group);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// A request that is on its way to the model's queue.
pub struct Preparation {
    state: Arc<State>,
    pub claim: Arc<Claim>,
    /// The worker thread, which is kept from one stage to the next unless the size class changes.
    permit: Option<(SizeClass, WorkerPermit)>,
}

impl Preparation {
    /// Receives a request's body, and parses it.
    pub async fn begin(state: &Arc<State>, request: Request) -> Result<(Self, Value)> {
        let connection = request.extensions().get::<Arc<Connection>>().expect("every request has one").clone();
        let upload = Upload::new(request.into_body());
        state.ready()?;
        let account = Account::new(&state.budget);
        account.take(BASE_BYTES, "its buffers")?;
        let bytes = state.unless_stopping(upload.receive(state.settings.body_bytes, &account)).await?;

        let claim = Arc::new(Claim { account, _connection: connection.serve() });
        let mut preparation = Self { state: state.clone(), claim, permit: None };
        let body = preparation.run(SizeClass::Light, move |_, account| body::parse(bytes, account)).await?;
        Ok((preparation, body))
    }

    /// Takes the model that a body names. While that is being loaded, the request holds no worker thread.
    pub async fn target(&mut self, body: &Value) -> Result<Arc<Target>> {
        let listing = self.state.models.find(Field::named(body, "").get("model").text()?)?;
        if let Some(target) = Target::at_once(&self.state, listing) {
            return Ok(target.into());
        }
        self.permit = None;
        Ok(Target::when_loaded(&self.state, listing).await?.into())
    }

    /// Runs one stage in the pool for the memory that the request has taken, or in that for `min_class` if it is
    /// heavier.
    pub async fn run<T: Send + 'static>(
        &mut self,
        min_class: SizeClass,
        stage: impl FnOnce(&Arc<State>, &Account) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let size_class = min_class.max(self.claim.account.size_class());
        let permit = match self.permit.take().filter(|(held, _)| *held == size_class) {
            Some((_, permit)) => permit,
            None => self.state.unless_stopping(self.wait_for_worker(size_class)).await?,
        };
        let state = self.state.clone();
        let claim = self.claim.clone();
        let work = async {
            let seconds = MAX_STAGE_TIME.as_secs();
            let too_slow = |_| ApiError::invalid(format!("preparing the request takes more than {seconds} seconds"));
            timeout(MAX_STAGE_TIME, permit.run(move || stage(&state, &claim.account))).await.map_err(too_slow)??
        };
        let outcome = self.state.unless_stopping(work).await;
        self.permit = Some((size_class, permit));
        outcome
    }

    /// Gives up the worker thread.
    pub fn into_claim(self) -> Arc<Claim> {
        self.claim
    }

    async fn wait_for_worker(&self, size_class: SizeClass) -> Result<WorkerPermit> {
        let pool = self.state.workers.preparing(size_class);
        self.state.ready()?;
        let status = self.state.models.status();
        if pool.waiting() >= MAX_WAITING.max(status.parallel.saturating_add(status.queue)) {
            return Err(ApiError::busy("too many requests of this size are waiting to be read"));
        }
        Ok(pool.acquire().await)
    }
}

/// Takes the memory that a job's replies need before they begin, and returns the lightest size class in which to start
/// them.
pub fn charge_replies(job: &Job, context: usize, account: &Account) -> Result<SizeClass> {
    let biases = job.options.sampling.as_ref().map_or(0, |sampling| sampling.logit_bias.len());
    let reply_bytes = |input| PROMPT_TOKEN_BYTES * max_prompt_tokens(input).min(context) + BIAS_BYTES * biases;
    account.take(job.choices * job.inputs.iter().map(reply_bytes).sum::<usize>(), "the prompts of its replies")?;

    let chats = job.inputs.iter().filter_map(|input| if let Input::Chat(chat) = input { Some(chat) } else { None });
    let images = chats.clone().flat_map(|chat| &chat.messages).flat_map(|message| &message.images);
    let pixels: u64 = images.map(|(_, image)| image.pixel_count()).sum();
    // A short schema or pattern can take long to compile.
    let is_constrained =
        job.options.json.is_some() || job.options.grammar.is_some() || chats.clone().any(|chat| !chat.tools.is_empty());
    Ok(if pixels > MAX_ORDINARY_PIXELS {
        SizeClass::Heavy
    } else if pixels > 0 || is_constrained {
        SizeClass::Ordinary
    } else {
        SizeClass::Light
    })
}

/// An upper bound on a prompt's tokens. No text has more tokens than bytes.
fn max_prompt_tokens(input: &Input) -> usize {
    let of_message = |message: &Message| {
        let calls: usize = message.calls.iter().map(|call| call.arguments.len()).sum();
        message.content.len() + message.reasoning.as_ref().map_or(0, String::len) + calls
    };
    match input {
        Input::Chat(chat) => chat.messages.iter().map(of_message).sum(),
        Input::Text(text) => text.len(),
        Input::Tokens(tokens) => tokens.len(),
        Input::Infill(before, after) => before.len() + after.len(),
    }
}
