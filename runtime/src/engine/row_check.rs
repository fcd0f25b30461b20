//! Makes sure that a token's logits do not depend on the size of its step, on GPUs whose compilers may rearrange
//! arithmetic.
//!
//! A GPU has kernels for one row, for a few and for many, which are written to sum in the same order. wgpu cannot turn off
//! Metal's fast math, or forbid Vulkan and DirectX to contract. So at a model's first load, the same tokens are run in
//! steps of each size, and the kernels that disagree with those for a few rows are given up.

use tensorweld_codegen::Bucket;
use tensorweld_driver::{Api, CacheEntry, Kind, MatrixUnit, Target};
use tensorweld_formats::Checkpoint;

use super::{Engine, Feed, Logits, Sequence};
use crate::device::Backend;
use crate::placement::Placement;
use crate::{Error, Result, prefix};

/// The tokens in front of those that are compared. They pass the end of attention's first chunk.
const PREFIX_TOKENS: usize = 300;
/// More than a step of a few rows takes.
const COMPARED_TOKENS: usize = Bucket::SMALL_BATCH + 2;
const FEW_ROWS: usize = COMPARED_TOKENS / 2;

/// The size of step that gives other bits than steps of a few rows do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mismatch {
    OneRow,
    ManyRows,
}

impl Mismatch {
    /// Gives up the next of the kernels that may be at fault, and says what that costs. `None` if only those for one
    /// row are left.
    pub fn narrow(self, target: &mut Target) -> Option<&'static str> {
        Some(match self {
            _ if target.max_step_rows == 1 => return None,
            Self::ManyRows if target.matrix == Some(MatrixUnit::Simdgroup) => {
                target.matrix = None;
                "prompts are read without its matrix instructions"
            }
            Self::ManyRows if target.max_step_rows > Bucket::SMALL_BATCH => {
                target.max_step_rows = Bucket::SMALL_BATCH;
                "prompts are read by the kernels for a few rows"
            }
            Self::OneRow if target.has_one_row_kernels => {
                target.has_one_row_kernels = false;
                "single tokens are decoded by the kernels for a few rows"
            }
            _ => {
                target.max_step_rows = 1;
                "every step has one token"
            }
        })
    }
}

/// The check of one model on its devices. The mismatches that it found are cached, a byte for each.
pub(super) struct RowCheck {
    /// `None` if there is nothing left to check.
    verdict: Option<CacheEntry>,
    mismatches: Vec<Mismatch>,
}

impl RowCheck {
    /// Narrows the placement's GPUs by what an earlier load has found.
    pub fn begin(placement: &mut Placement, checkpoint: &Checkpoint) -> Result<Self> {
        let mut check = Self { verdict: None, mismatches: Vec::new() };
        // NVRTC is told to rearrange nothing, and the tests run on software adapters.
        let is_suspect = |backend: &Backend| matches!(backend, Backend::Gpu(gpu) if gpu.api == Api::Wgpu && gpu.kind != Kind::Software);
        if !placement.seats.iter().any(|seat| is_suspect(&seat.backend)) {
            return Ok(check);
        }
        // The context follows the free memory, and changes no arithmetic.
        let settings = (placement.settings.cpu.batch, placement.settings.cpu.cache, placement.settings.activations);
        let key = prefix::key([checkpoint], &format!("{}; {settings:?}", placement.arithmetic()));
        let verdict = CacheEntry::new("verdicts", &["rows", blake3::Hash::from(key).to_hex().as_str()]);
        match verdict.load() {
            Some(bytes) => {
                let known = |byte| if byte == Mismatch::OneRow as u8 { Mismatch::OneRow } else { Mismatch::ManyRows };
                bytes.into_iter().try_for_each(|byte| narrow_all(placement, known(byte)))?;
            }
            None => check.verdict = Some(verdict),
        }
        Ok(check)
    }

    /// Whether an engine can be kept. If not, the placement has been narrowed, and must be loaded again.
    pub fn passes(&mut self, engine: &mut Engine, placement: &mut Placement) -> Result<bool> {
        let Some(verdict) = &self.verdict else { return Ok(true) };
        if let Some(mismatch) = engine.find_mismatch()? {
            narrow_all(placement, mismatch)?;
            self.mismatches.push(mismatch);
            return Ok(false);
        }
        // A shorter context has not shown all that a longer one would.
        if engine.context >= PREFIX_TOKENS + COMPARED_TOKENS {
            verdict.store(&Vec::from_iter(self.mismatches.iter().map(|&mismatch| mismatch as u8)));
        }
        Ok(true)
    }
}

fn narrow_all(placement: &mut Placement, mismatch: Mismatch) -> Result<()> {
    for seat in &mut placement.seats {
        let Backend::Gpu(gpu) = &mut seat.backend else { continue };
        if gpu.api == Api::Wgpu {
            let remedy = mismatch.narrow(&mut gpu.target).ok_or_else(|| {
                Error::Device(format!("{} gives other bits each time for the same work; use --device cpu", gpu.name))
            })?;
            tracing::warn!("{} gives other bits in steps of other sizes, so {remedy}, which is slower", gpu.name);
            seat.compiled = None;
        }
    }
    Ok(())
}

impl Engine {
    /// Runs the same tokens in steps of a few rows, of many and of one, and compares the bits of their logits.
    pub(super) fn find_mismatch(&mut self) -> Result<Option<Mismatch>> {
        let mut sequence = Sequence::default();
        let mismatch = self.compare_step_sizes(&mut sequence);
        self.close(sequence);
        mismatch
    }

    fn compare_step_sizes(&mut self, sequence: &mut Sequence) -> Result<Option<Mismatch>> {
        let length = self.context.min(PREFIX_TOKENS + COMPARED_TOKENS);
        let mut random = fastrand::Rng::with_seed(0);
        let tokens = Vec::from_iter((0..length).map(|_| random.u32(..self.vocabulary as u32)));
        let (prefix, compared) = tokens.split_at(length.saturating_sub(COMPARED_TOKENS));
        self.reserve(sequence, length)?;
        for chunk in prefix.chunks(self.batch()) {
            self.extend(sequence, chunk, None)?;
        }
        // Pages are simply written again. Recurrent state must be put back.
        let mut slot = Vec::new();
        self.save(sequence, None, &mut slot)?;

        let mut bits_in_steps_of = |rows: usize| -> Result<Vec<u32>> {
            self.restore(sequence, None, &mut &slot[..])?;
            sequence.assume(prefix, 0);
            let mut bits = Vec::new();
            for tokens in compared.chunks(rows.min(self.outputs())) {
                let logits = self.step(&mut [Feed { sequence, tokens, logits: Logits::All }])?;
                bits.extend(logits.iter().map(|logit| logit.to_bits()));
            }
            Ok(bits)
        };
        let few = bits_in_steps_of(FEW_ROWS)?;
        Ok(if bits_in_steps_of(COMPARED_TOKENS)? != few {
            Some(Mismatch::ManyRows)
        } else {
            (bits_in_steps_of(1)? != few).then_some(Mismatch::OneRow)
        })
    }
}
