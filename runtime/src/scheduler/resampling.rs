//! Samples again, under a token mask, when a grammar forbids the device's token.
//!
//! A mask can take longer than a forward pass, so it is computed on other threads while the rest of the batch goes on.

use std::sync::mpsc::{Receiver, channel};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tensorweld_codegen::sampling::{OwnedSamplingParams, Scores};
use tensorweld_reference::Sampler;
use tensorweld_text::ReplyParser;

use super::Request;
use crate::{Error, Result};

/// The most threads that compute masks.
const MAX_THREADS: usize = 8;
/// The stack of a thread that runs grammars, which recurse as deeply as a schema nests.
pub(crate) const GRAMMAR_STACK_BYTES: usize = 16 << 20;

/// Why the device's token is not a request's next one.
pub(super) struct Override {
    /// The token that the grammar forces. Without one, it has forbidden the device's.
    pub forced: Option<u32>,
    /// What the device gave for its own token, if the request wants scores.
    pub scores: Option<Scores>,
}

/// The token that replaces the device's.
pub(super) struct Resampled {
    pub token: u32,
    pub scores: Option<Scores>,
    /// The request's parser, which a mask makes stricter.
    pub parser: Box<ReplyParser>,
}

/// The threads, which are started when the first token is overridden.
#[derive(Default)]
pub(super) struct Resampler {
    threads: Option<ThreadPool>,
}

impl Resampler {
    /// Starts on a request's next token, given the row of logits from which the device sampled.
    pub fn start(
        &mut self,
        request: &Request,
        change: Override,
        mut logits: Vec<f32>,
    ) -> Result<Receiver<Result<Resampled>>> {
        // The request keeps its own parser, since it may be cancelled or preempted meanwhile.
        let mut parser = request.parser.clone().expect("only a parser overrides a token");
        let params = OwnedSamplingParams::from(request.sampler.params());
        let position = request.sampler.tokens().len();
        let resample = move || {
            let token = match change.forced {
                Some(token) => token,
                None => {
                    // The mask leaves the logits of allowed tokens as they are.
                    parser.mask_logits(&mut logits)?;
                    Sampler::default().sample(&logits, &params.params()).ok_or(Error::BadLogits { position })?
                }
            };
            let scores = change.scores.map(|scores| Scores { logit: logits[token as usize], ..scores });
            Ok(Resampled { token, scores, parser })
        };
        let (sender, receiver) = channel();
        self.threads()?.spawn(move || _ = sender.send(resample()));
        Ok(receiver)
    }

    fn threads(&mut self) -> Result<&ThreadPool> {
        let start = || {
            ThreadPoolBuilder::new()
                .num_threads(num_cpus::get().min(MAX_THREADS))
                .thread_name(|_| "tensorweld-mask".into())
                .stack_size(GRAMMAR_STACK_BYTES)
                // The request finds its channel closed, and fails alone.
                .panic_handler(drop)
                .build()
                .map_err(|why| Error::Resources(format!("cannot start the threads for guided decoding: {why}")))
        };
        let threads = self.threads.take().map_or_else(start, Ok)?;
        Ok(self.threads.insert(threads))
    }
}
