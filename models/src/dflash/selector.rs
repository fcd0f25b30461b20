//! Chooses a block's draft tokens. The graph keeps the best few candidates for each position, and the host then scores
//! them from position to position, given the token that it chose before.

use tensorweld_formats::{Blocks, Checkpoint, Format};
use tensorweld_graph::{Scope, Weights, ensure};
use tensorweld_ops::{Attend, Layers, top_k};

use super::config::{Config, MAX_BLOCK_SIZE, SCOPE, setting};
use super::layers::DraftOutputs;
use crate::{Result, Source};

/// The number of candidates for a drafter that has no selector. A token outside them is seldom sampled.
const DEFAULT_CANDIDATES: usize = 16;
const MAX_CANDIDATES: usize = 256;

/// What the runtime must know to run a DFlash drafter.
///
/// A forward pass of the draft entry point takes a block: the last accepted token, and then mask tokens. It gives a row
/// of candidates for each mask.
#[derive(Debug, Clone)]
pub struct DFlash {
    /// The number of tokens in a block, which is one more than the number of draft tokens.
    pub block: usize,
    /// The id of the mask token.
    pub mask: u32,
    /// The number of candidates for each position.
    candidates: usize,
    row_width: usize,
    /// Present in DFlash2.
    selector: Option<Selector>,
}

/// DFlash2's low-rank score for a pair of consecutive tokens.
#[derive(Debug, Clone)]
struct Selector {
    /// Each token's vector as the earlier of the pair.
    predecessors: Codebook,
    /// Each token's vector as the later of the pair.
    successors: Codebook,
}

/// A table of `[vocab_size, rank]`, which stays in its file.
#[derive(Debug, Clone)]
struct Codebook {
    format: Format,
    table: Blocks,
    rank: usize,
}

impl Codebook {
    fn open(source: &Source<'_>, name: &str, vocab_size: usize, rank: usize) -> Result<Self> {
        let weight = source.find(name)?;
        let shape = weight.shape;
        let is_table = shape.axes() == [vocab_size, rank] && weight.format.band_rows() == 1;
        ensure!(is_table, "{name} is {shape}; expected a table of [{vocab_size}, {rank}]");
        Ok(Self { format: weight.format, table: weight.blocks(source.checkpoint)?, rank })
    }

    fn row(&self, token: u32) -> Vec<f32> {
        let row_bytes = self.format.row_bytes(self.rank);
        let start = token as usize * row_bytes;
        let mut row = vec![0.0; self.rank];
        self.format.decode(&self.table.read(start..start + row_bytes), &mut row);
        row
    }
}

impl DFlash {
    /// The name of the graph output whose rows [`scores`](Self::scores) reads.
    pub const OUTPUT: &str = "draft_candidates";

    /// Whether a file holds a DFlash drafter.
    pub(crate) fn is_in(checkpoint: &Checkpoint) -> bool {
        checkpoint.architecture().starts_with(SCOPE)
            || checkpoint.metadata().keys().any(|key| key.starts_with("dflash_config."))
    }

    /// Adds [`OUTPUT`](Self::OUTPUT) to the graph. Each of its rows has a position's best logits, then their token ids,
    /// and then the position's vector for the selector.
    pub(super) fn new<'g>(
        root: Scope<'g>,
        source: &Source<'_>,
        config: &Config,
        DraftOutputs { hidden, logits }: DraftOutputs<'g>,
    ) -> Result<Self> {
        let s = root.child(SCOPE);
        let vocab_size = logits.shape().width();
        let size_or = |name: &str, default: usize| setting(name, name, |key| source.size_or(key, default));
        let mask = match source.checkpoint.metadata().get("tokenizer.ggml.mask_token_id")? {
            Some(mask) => mask,
            None => setting("mask_token_id", "mask_token_id", |key| source.require(key))?,
        };
        ensure!((mask as usize) < vocab_size, "its mask, {mask}, is outside the vocabulary of {vocab_size}");
        let windows = config.attention.iter().filter_map(Attend::window);
        let block = windows.fold(size_or("block_size", 16)?.min(MAX_BLOCK_SIZE), usize::min);
        ensure!(block > 1, "a block of one token leaves nothing to draft");

        let candidates = size_or("selector_top_k", DEFAULT_CANDIDATES)?.min(MAX_CANDIDATES).min(vocab_size);
        let best = top_k(logits.within(s), candidates);
        let ids_as_floats = Vec::from_iter((0..vocab_size).map(|id| id as f32));
        let mut row = logits.gather(best).concat(s.constant(&ids_as_floats).gather(best));
        let mut selector = None;
        if s.has("selector_hidden.weight") {
            let rank = setting("selector_rank", "selector_rank", |key| source.size(key))?;
            selector = Some(Selector {
                predecessors: Codebook::open(source, "selector_predecessor.weight", vocab_size, rank)?,
                successors: Codebook::open(source, "selector_successor.weight", vocab_size, rank)?,
            });
            row = row.concat(s.linear("selector_hidden", hidden, rank));
        }
        s.output(Self::OUTPUT, row);
        Ok(Self { block, mask, candidates, row_width: row.shape().width(), selector })
    }

    /// The number of floats in a row of [`OUTPUT`](Self::OUTPUT).
    pub fn row_width(&self) -> usize {
        self.row_width
    }

    /// The token ids and scores of one position's candidates, from its row of [`OUTPUT`](Self::OUTPUT) and the token
    /// before it.
    pub fn scores(&self, row: &[f32], previous_token: u32) -> Vec<(u32, f32)> {
        let (logits, rest) = row.split_at(self.candidates);
        let (ids, hidden) = rest.split_at(self.candidates);
        let mut scores = Vec::from_iter(ids.iter().map(|&id| id as u32).zip(logits.iter().copied()));
        let Some(Selector { predecessors, successors }) = &self.selector else { return scores };
        let query = Vec::from_iter(predecessors.row(previous_token).iter().zip(hidden).map(|(a, b)| a * b));
        for (id, score) in &mut scores {
            *score += successors.row(*id).iter().zip(&query).map(|(a, b)| a * b).sum::<f32>();
        }
        scores
    }
}
