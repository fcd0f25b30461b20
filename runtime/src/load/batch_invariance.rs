//! Makes sure that a token's logits do not depend on the batch size, on GPUs whose compilers may rearrange arithmetic.
//!
//! A GPU has kernels for one token, for a small batch and for a large one, which are written to sum in the same order.
//! wgpu cannot turn off Metal's fast math, or forbid Vulkan and DirectX to contract. So at a model's first load, the
//! same tokens are run in batches of each size, and the kernels that disagree with those for a small batch are given
//! up.

use serde::{Deserialize, Serialize};
use tensorweld_codegen::Bucket;
use tensorweld_driver::{AdapterKind, Api, CacheEntry, MatrixUnit, Target};
use tensorweld_formats::Checkpoint;

use super::Placement;
use crate::device::ResolvedDevice;
use crate::kv_cache::{Sequence, StatePart, fingerprint};
use crate::runner::{LogitsFor, ModelRunner, SequenceInput};
use crate::{Error, Result};

/// The tokens in front of those that are compared. They pass the end of attention's first chunk.
const PREFIX_TOKENS: usize = 300;
/// The tokens whose logits are compared, which are more than a small batch takes.
const COMPARED_TOKENS: usize = Bucket::SMALL_BATCH + 2;
const SMALL_BATCH_TOKENS: usize = COMPARED_TOKENS / 2;

/// The size of batch that gives other bits than small batches do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Mismatch {
    OneToken,
    LargeBatch,
}

impl Mismatch {
    /// Gives up the next of the kernels that may be at fault, and says what that costs. `None` if only those for one
    /// token are left.
    pub fn narrow(self, target: &mut Target) -> Option<&'static str> {
        Some(match self {
            _ if target.max_batch_tokens == 1 => return None,
            Self::LargeBatch if target.matrix == Some(MatrixUnit::Simdgroup) => {
                target.matrix = None;
                "prefill runs without its matrix instructions"
            }
            Self::LargeBatch if target.max_batch_tokens > Bucket::SMALL_BATCH => {
                target.max_batch_tokens = Bucket::SMALL_BATCH;
                "prefill runs on the kernels for small batches"
            }
            Self::OneToken if target.has_one_row_kernels => {
                target.has_one_row_kernels = false;
                "single tokens are decoded by the kernels for small batches"
            }
            _ => {
                target.max_batch_tokens = 1;
                "every batch has one token"
            }
        })
    }
}

/// The check of one model on its devices. The mismatches that it found are cached, a byte for each.
pub(super) struct InvarianceCheck {
    /// Where the mismatches are to be cached, or `None` if there is nothing left to check.
    cache_entry: Option<CacheEntry>,
    pub mismatches: Vec<Mismatch>,
}

impl InvarianceCheck {
    /// Narrows the placement's GPUs by what an earlier load has found.
    pub fn begin(placement: &mut Placement, checkpoint: &Checkpoint) -> Result<Self> {
        let mut check = Self { cache_entry: None, mismatches: Vec::new() };
        // NVRTC is told to rearrange nothing, and the tests run on software adapters.
        let is_suspect = |device: &ResolvedDevice| matches!(device, ResolvedDevice::Gpu(gpu) if gpu.api == Api::Wgpu && gpu.kind != AdapterKind::Software);
        if !placement.assignments.iter().any(|assignment| is_suspect(&assignment.resolved)) {
            return Ok(check);
        }
        // The context follows the free memory, and changes no arithmetic.
        let settings = (placement.settings.batch, placement.settings.kv_cache, placement.settings.activations);
        let key = fingerprint([checkpoint], &format!("{}; {settings:?}", placement.arithmetic()));
        let cache_entry = CacheEntry::new("verdicts", &["rows", blake3::Hash::from(key).to_hex().as_str()]);
        match cache_entry.load() {
            Some(bytes) => {
                for byte in bytes {
                    let mismatch =
                        if byte == Mismatch::OneToken as u8 { Mismatch::OneToken } else { Mismatch::LargeBatch };
                    narrow_all(placement, mismatch)?;
                    check.mismatches.push(mismatch);
                }
            }
            None => check.cache_entry = Some(cache_entry),
        }
        Ok(check)
    }

    /// Whether a loaded model can be kept. If not, the placement has been narrowed, and must be loaded again.
    pub fn passes(&mut self, runner: &mut ModelRunner, placement: &mut Placement) -> Result<bool> {
        let Some(cache_entry) = &self.cache_entry else { return Ok(true) };
        if let Some(mismatch) = runner.find_mismatch()? {
            narrow_all(placement, mismatch)?;
            self.mismatches.push(mismatch);
            return Ok(false);
        }
        // A shorter context has not shown all that a longer one would.
        if runner.context >= PREFIX_TOKENS + COMPARED_TOKENS {
            cache_entry.store(&Vec::from_iter(self.mismatches.iter().map(|&mismatch| mismatch as u8)));
        }
        Ok(true)
    }
}

/// Gives up the next suspect kernels on every wgpu device of a placement.
pub(super) fn narrow_all(placement: &mut Placement, mismatch: Mismatch) -> Result<()> {
    for assignment in &mut placement.assignments {
        let ResolvedDevice::Gpu(gpu) = &mut assignment.resolved else { continue };
        if gpu.api == Api::Wgpu {
            let remedy = mismatch.narrow(&mut gpu.target).ok_or_else(|| {
                Error::Device(format!("{} gives other bits each time for the same work; use --device cpu", gpu.name))
            })?;
            tracing::warn!("{} gives other bits in batches of other sizes, so {remedy}, which is slower", gpu.name);
            assignment.compiled = None;
        }
    }
    Ok(())
}

impl ModelRunner {
    /// Runs the same tokens in small batches, in a large one and one by one, and compares the bits of their logits.
    pub(super) fn find_mismatch(&mut self) -> Result<Option<Mismatch>> {
        let mut sequences = <[Sequence; 2]>::default();
        let mismatch = match &mut sequences {
            both if self.is_bidirectional => self.compare_with_batch_mate(both),
            [sequence, _] => self.compare_batch_sizes(sequence),
        };
        sequences.into_iter().for_each(|sequence| self.free(sequence));
        mismatch
    }

    /// An encoder's sequence cannot be cut into batches, so it is run alone and then beside a mate that makes the batch
    /// one size larger.
    fn compare_with_batch_mate(&mut self, [sequence, mate]: &mut [Sequence; 2]) -> Result<Option<Mismatch>> {
        let limit = self.context.min(self.max_logit_rows());
        let tokens = self.random_tokens(limit.min(COMPARED_TOKENS));
        let cases =
            [(SMALL_BATCH_TOKENS, COMPARED_TOKENS, Mismatch::LargeBatch), (1, SMALL_BATCH_TOKENS, Mismatch::OneToken)];
        for (alone, together, mismatch) in cases {
            let (own, others) = tokens[..together.min(limit)].split_at(alone.min(limit));
            let mut bits_beside = |others: &[u32]| -> Result<Vec<u32>> {
                sequence.set_tokens(&[], 0);
                mate.set_tokens(&[], 0);
                let rows = self.forward(&mut [
                    SequenceInput { sequence, tokens: own, logits: LogitsFor::All },
                    SequenceInput { sequence: mate, tokens: others, logits: LogitsFor::All },
                ])?;
                Ok(rows.iter().map(|value| value.to_bits()).collect())
            };
            let bits_alone = bits_beside(&[])?;
            if !bits_beside(others)?.starts_with(&bits_alone) {
                return Ok(Some(mismatch));
            }
        }
        Ok(None)
    }

    fn random_tokens(&self, count: usize) -> Vec<u32> {
        let mut random = fastrand::Rng::with_seed(0);
        (0..count).map(|_| random.u32(..self.vocabulary as u32)).collect()
    }

    fn compare_batch_sizes(&mut self, sequence: &mut Sequence) -> Result<Option<Mismatch>> {
        let length = self.context.min(PREFIX_TOKENS + COMPARED_TOKENS);
        let tokens = self.random_tokens(length);
        let (prefix, compared) = tokens.split_at(length.saturating_sub(COMPARED_TOKENS));
        self.reserve(sequence, length)?;
        for chunk in prefix.chunks(self.max_batch_tokens()) {
            self.extend(sequence, chunk, None)?;
        }
        // Pages are simply written again. Recurrent state must be put back.
        let mut slot = Vec::new();
        self.save(sequence, StatePart::Slot, &mut slot)?;

        let mut bits_in_batches_of = |rows: usize| -> Result<Vec<u32>> {
            self.restore(sequence, StatePart::Slot, &mut &slot[..])?;
            sequence.set_tokens(prefix, 0);
            let mut bits = Vec::new();
            for tokens in compared.chunks(rows.min(self.max_logit_rows())) {
                let logits = self.forward(&mut [SequenceInput { sequence, tokens, logits: LogitsFor::All }])?;
                bits.extend(logits.iter().map(|logit| logit.to_bits()));
            }
            Ok(bits)
        };
        let in_small_batches = bits_in_batches_of(SMALL_BATCH_TOKENS)?;
        Ok(if bits_in_batches_of(COMPARED_TOKENS)? != in_small_batches {
            Some(Mismatch::LargeBatch)
        } else {
            (bits_in_batches_of(1)? != in_small_batches).then_some(Mismatch::OneToken)
        })
    }
}
