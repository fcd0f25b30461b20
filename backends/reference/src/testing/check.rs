//! Compares an executor with the reference, and with itself under other schedules.

use std::slice::from_ref;

use tensorweld_formats::Format;
use tensorweld_graph::{Batch, MAX_DRAFT_TOKENS, PAGE_TOKENS};

use super::{Case, RESULT, random_tokens, run_sequences};
use tensorweld_codegen::{Executor, KvCacheType, Rounding};

/// Ways to cut a sequence into forward passes, as the tokens in each.
/// Together they reach every bucket, register tile and way of unpacking.
pub const SCHEDULES: [&[usize]; 3] = [&[1], &[2, 3, 4, 5, 6, 7, 11, 13], &[64, 33]];

/// A case, and how it is run and judged.
pub struct Check {
    /// What the case is about, for messages.
    pub name: String,
    /// The graph and its weights. The graph has a row of output for each token.
    pub case: Case,
    /// How activations are rounded, in the reference too.
    pub rounding: Rounding,
    /// The element type of the KV cache, in the reference too.
    pub cache: KvCacheType,
    /// The number of tokens to run.
    pub tokens: usize,
    /// The error allowed, relative to the largest result.
    pub tolerance: f32,
    /// Whether its results are meant to depend on where forward passes begin and end.
    pub depends_on_batches: bool,
}

impl Check {
    /// A check in which nothing is rounded.
    pub fn new(name: String, case: Case, tokens: usize, tolerance: f32) -> Self {
        Self {
            name,
            case,
            rounding: Rounding::None,
            cache: KvCacheType::F32,
            tokens,
            tolerance,
            depends_on_batches: false,
        }
    }

    /// The format of each of its tensors.
    pub fn formats(&self) -> impl Iterator<Item = Format> {
        self.case.checkpoint.tensors().map(|tensor| tensor.format)
    }

    /// An executor's results, in the largest batches that every case is loaded for.
    pub fn results(&self, executor: &mut dyn Executor) -> Vec<f32> {
        run_sequences(executor, from_ref(&random_tokens(1, self.tokens)), &[super::BATCH]).remove(0)
    }

    /// The reference's results.
    pub fn expected(&self) -> Vec<f32> {
        self.results(&mut self.case.reference(self.rounding, self.cache))
    }

    /// The largest error relative to the largest result, or the first one that is too large.
    pub fn accuracy(&self, got: &[f32], want: &[f32]) -> Result<f32, String> {
        let largest = want.iter().fold(0.0f32, |largest, x| largest.max(x.abs()));
        assert!(largest > 0.0 && want.iter().all(|x| x.is_finite()), "{}: the case proves nothing", self.name);
        assert_eq!(got.len(), want.len(), "{}", self.name);
        got.iter().zip(want).enumerate().try_fold(0.0f32, |worst, (at, (got, want))| {
            match (got - want).abs() / largest {
                error if error <= self.tolerance => Ok(worst.max(error)),
                _ => Err(format!("{}: element {at} is {got}, not {want}", self.name)),
            }
        })
    }

    /// Checks that the bits of `results` come again in batches of `chunks` tokens, beside another sequence and alone. A
    /// case that depends on where batches end is compared with the reference in the same batches instead.
    pub fn exactness(&self, executor: &mut dyn Executor, chunks: &[usize], results: &[f32]) -> Result<(), String> {
        let sequences = [random_tokens(2, self.tokens * 2 / 3), random_tokens(1, self.tokens)];
        // The second run also finds the first one's state in its slot and pages.
        for (sequences, company) in [(&sequences[..], "beside a mate"), (&sequences[1..], "alone")] {
            let again = run_sequences(executor, sequences, chunks).pop().expect("a result for each sequence");
            if self.depends_on_batches {
                let want = run_sequences(
                    &mut self.case.reference(self.rounding, self.cache),
                    &sequences[sequences.len() - 1..],
                    chunks,
                );
                self.accuracy(&again, &want[0])
                    .map_err(|fault| format!("{fault}, {company}, in steps of {chunks:?}"))?;
            } else if !again.iter().map(|x| x.to_bits()).eq(results.iter().map(|x| x.to_bits())) {
                return Err(format!("{}: bits differ {company}, in steps of {chunks:?}", self.name));
            }
        }
        Ok(())
    }

    /// Checks that the bits of `results` come again when batches end in draft tokens, of which the last few are
    /// rejected.
    pub fn rollback(&self, executor: &mut dyn Executor, results: &[f32]) -> Result<(), String> {
        if self.depends_on_batches || self.case.graph.states().next().is_none() {
            return Ok(());
        }
        let sequence = random_tokens(1, self.tokens);
        let width = results.len() / self.tokens;
        let pages: Vec<u32> = (0..(self.tokens + MAX_DRAFT_TOKENS).div_ceil(PAGE_TOKENS) as u32).collect();
        executor.reserve(1, pages.len()).expect("memory for the state");
        let mut position = 0;
        let mut replay = 0;
        // Each batch has some certain tokens, then some drafts that are right, and then some that are wrong.
        let batches = [[1, 0, 15], [1, 3, 2], [0, 0, 1], [1, 0, 0], [0, 1, 0], [0, 1, 0], [1, 15, 0], [1, 7, 8]];
        for [certain, right, wrong] in batches.into_iter().cycle() {
            let Some(kept) = sequence.get(position..position + certain + right) else { break };
            let tokens = [kept, &random_tokens(3, wrong)].concat();
            let mut batch = Batch::default();
            batch.push(0, position, &tokens, &pages, tokens.len());
            batch.speculate(replay, right + wrong);
            executor.run(&batch).expect("a step within bounds");
            let got = &executor.output(RESULT).expect("a working device")[..kept.len() * width];
            if got.iter().zip(&results[position * width..]).any(|(a, b)| a.to_bits() != b.to_bits()) {
                return Err(format!("{}: bits differ after position {position}, with draft tokens", self.name));
            }
            position += kept.len();
            replay = right;
        }
        Ok(())
    }
}
