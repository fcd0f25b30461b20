//! From a prompt to a streamed reply.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use serde::Serialize;
use tensorweld_text::{Chat, Decoder, Message, Part, ReasoningParser};

use crate::sampling::Drawer;
use crate::{Error, Model, Result, Sampling};

/// What the model is asked to continue. Made from a `&str` or a `&Chat`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// Plain text, with no template around it. The text of a special token becomes that token.
    Raw(&'a str),
    /// A conversation, which goes through the chat template.
    Chat(&'a Chat),
}

impl<'a> From<&'a str> for Prompt<'a> {
    fn from(text: &'a str) -> Self {
        Self::Raw(text)
    }
}

impl<'a> From<&'a Chat> for Prompt<'a> {
    fn from(chat: &'a Chat) -> Self {
        Self::Chat(chat)
    }
}

/// How to generate one reply.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate. Without a limit, the reply may fill the context.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen. The default is the model's own [`sampling`](crate::ModelFile::sampling).
    pub sampling: Option<Sampling>,
    /// The same seed, prompt and sampling give the same reply. The default is a random one.
    pub seed: Option<u64>,
    /// Go on past the tokens that end a reply.
    pub ignore_eos: bool,
}

/// What [`Model::generate`] reports while it works. There is an event between any two steps of the model, so each is a
/// chance to cancel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The model is about to read the next chunk of the prompt.
    Prefill {
        /// Tokens of the prompt that it has read or still knew.
        done: usize,
        /// Tokens in the prompt.
        total: usize,
    },
    /// A token was generated. Any text that it completes follows.
    Token(u32),
    /// More of the model's reasoning, in whole characters and without its tags.
    Reasoning(&'a str),
    /// More of the answer, in whole characters.
    Answer(&'a str),
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it.
    Stop,
    /// It reached [`GenerateOptions::max_tokens`].
    Length,
    /// Prompt and reply filled the context.
    Context,
    /// The callback asked to stop.
    Cancelled,
}

/// A finished reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reply {
    /// Everything that was generated, reasoning and its tags included.
    pub text: String,
    /// The reasoning alone; empty if there was none.
    pub reasoning: String,
    /// The answer alone.
    pub answer: String,
    /// The generated ids, with the end token if there was one.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub finish: Finish,
    /// The seed that reproduces it.
    pub seed: u64,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How much of the prompt the model still knew from its last call.
    pub cached_tokens: usize,
    /// The time until the first token.
    pub prefill_time: Duration,
    /// The time from the first token to the last.
    pub decode_time: Duration,
}

impl Reply {
    fn new(seed: u64, prompt_tokens: usize, cached_tokens: usize) -> Self {
        Self {
            text: String::new(),
            reasoning: String::new(),
            answer: String::new(),
            tokens: Vec::new(),
            finish: Finish::Cancelled,
            seed,
            prompt_tokens,
            cached_tokens,
            prefill_time: Duration::ZERO,
            decode_time: Duration::ZERO,
        }
    }

    /// The reply as a turn of the conversation, for the next prompt.
    pub fn message(&self) -> Message {
        let mut message = Message::assistant(&self.answer);
        message.reasoning = Some(self.reasoning.clone()).filter(|reasoning| !reasoning.is_empty());
        message
    }

    /// Prompt tokens read per second, not counting cached ones; `None` if the prompt was not read to its end.
    pub fn prefill_rate(&self) -> Option<f64> {
        let read = self.prompt_tokens - self.cached_tokens;
        (!self.tokens.is_empty()).then(|| read as f64 / self.prefill_time.as_secs_f64())
    }

    /// Tokens generated per second after the first, which comes with the prompt; `None` if there were none.
    pub fn decode_rate(&self) -> Option<f64> {
        (self.tokens.len() > 1).then(|| (self.tokens.len() - 1) as f64 / self.decode_time.as_secs_f64())
    }
}

impl Model {
    /// Generates a reply, and passes each [`Event`] to `on_event`, which may break to cancel. A cancelled reply is
    /// returned as far as it got, and the part of the prompt that was read is not read again.
    ///
    /// A prompt that leaves no room for a reply is [`Error::ContextOverflow`]; it is never cut.
    pub fn generate<'p>(
        &mut self,
        prompt: impl Into<Prompt<'p>>,
        options: &GenerateOptions,
        on_event: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let tokenizer = self.file.tokenizer()?;
        let (prompt, mut decoder, mut parser) = match prompt.into() {
            Prompt::Raw(text) => {
                (tokenizer.encode_with_bos(text)?, Decoder::continuing(tokenizer), ReasoningParser::disabled())
            }
            Prompt::Chat(chat) => {
                let prompt = self.file.chat_template()?.prompt(chat, tokenizer)?;
                (prompt.tokens, Decoder::starting(tokenizer), ReasoningParser::new(prompt.opens_reasoning))
            }
        };
        let (_, resumable) = prompt.split_last().ok_or(Error::EmptyPrompt)?;
        let context = self.context();
        if prompt.len() >= context {
            // A prompt that fills the context exactly still needs one place for the reply.
            return Err(Error::ContextOverflow { needed: prompt.len().max(context + 1), context });
        }
        // A random seed is kept small enough to type, and for every JSON reader to hold.
        let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
        let sampling = options.sampling.clone().map_or_else(|| self.file.sampling(), Ok)?;
        let mut drawer = Drawer::new(sampling, seed, prompt.clone())?;

        // The last token of the prompt is always fed again, for its logits.
        let shared = self.sequence.tokens().iter().zip(resumable).take_while(|(old, new)| old == new).count();
        let cached = self.engine.rewind(&mut self.sequence, shared);
        self.engine.reserve(&mut self.sequence, prompt.len())?;
        let mut stream = Stream { reply: Reply::new(seed, prompt.len(), cached), on_event, cancelled: false };
        let started = Instant::now();

        stream.reply.finish = loop {
            let tokens = drawer.text();
            let (done, total) = (self.sequence.tokens().len(), stream.reply.prompt_tokens);
            if done < total {
                stream.emit(Event::Prefill { done, total });
            }
            if options.max_tokens.is_some_and(|limit| stream.reply.tokens.len() >= limit) {
                break Finish::Length;
            } else if tokens.len() == context {
                break Finish::Context;
            } else if stream.cancelled {
                break Finish::Cancelled;
            }

            let unread = &tokens[done..];
            let length = chunk_length(done - cached, started.elapsed()).min(self.engine.batch());
            if let Some(chunk) = unread.get(..length).filter(|chunk| chunk.len() < unread.len()) {
                self.engine.extend(&mut self.sequence, chunk, None)?;
                continue;
            }
            let drawn = self.engine.extend(&mut self.sequence, unread, Some(drawer.draw()))?;
            let token = drawn.ok_or(Error::BadLogits { position: tokens.len() })?;
            drawer.push(token);
            stream.token(token, started.elapsed());
            if tokenizer.is_end(token) && !options.ignore_eos {
                break Finish::Stop;
            }
            stream.text(&decoder.push(token), &mut parser);
        };

        stream.text(&decoder.finish(), &mut parser);
        stream.parts(parser.finish());
        Ok(stream.reply)
    }
}

/// How many prompt tokens to read next, given how long the others took. A large model on a CPU can spend a minute on a
/// whole batch, during which nobody could cancel. Chunking never changes a result.
fn chunk_length(read: usize, elapsed: Duration) -> usize {
    /// With fewer rows than this, reading the weights costs about as much as multiplying them.
    const LEAST: usize = 48;
    const SECONDS: f64 = 2.0;
    ((read as f64 / elapsed.as_secs_f64() * SECONDS) as usize).max(LEAST)
}

/// Builds a reply, and tells the caller about each addition.
struct Stream<F> {
    reply: Reply,
    on_event: F,
    cancelled: bool,
}

impl<F: FnMut(Event) -> ControlFlow<()>> Stream<F> {
    fn emit(&mut self, event: Event) {
        self.cancelled |= (self.on_event)(event).is_break();
    }

    fn token(&mut self, token: u32, elapsed: Duration) {
        if self.reply.tokens.is_empty() {
            self.reply.prefill_time = elapsed;
        }
        self.reply.decode_time = elapsed - self.reply.prefill_time;
        self.reply.tokens.push(token);
        self.emit(Event::Token(token));
    }

    fn text(&mut self, text: &str, parser: &mut ReasoningParser) {
        self.reply.text += text;
        self.parts(parser.push(text));
    }

    fn parts(&mut self, parts: impl IntoIterator<Item = Part>) {
        for part in parts {
            match part {
                Part::Reasoning(text) => {
                    self.reply.reasoning += &text;
                    self.emit(Event::Reasoning(&text));
                }
                Part::Answer(text) => {
                    self.reply.answer += &text;
                    self.emit(Event::Answer(&text));
                }
            }
        }
    }
}
