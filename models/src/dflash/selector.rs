//! From a block's logits to its tokens. The graph keeps each slot's best few, and the host walks from slot to slot.

use tensorweld_formats::{Blocks, Checkpoint, Format};
use tensorweld_graph::{MAX_DRAFT_TOKENS, Scope, Value, Weights, ensure};
use tensorweld_ops::{Layers, top_k};

use super::{Config, SCOPE, setting};
use crate::{Result, Source};

/// The candidates of a drafter without a selector. A token outside them is seldom drawn.
const USUAL_CANDIDATES: usize = 16;
const MAX_CANDIDATES: usize = 256;

/// What the runtime must know of a DFlash drafter. A step takes an anchor and then masks, and has a row for each mask.
#[derive(Debug, Clone)]
pub struct DFlash {
    /// The tokens of a step, the anchor included.
    pub block: usize,
    /// The id of a mask.
    pub mask: u32,
    candidates: usize,
    row_width: usize,
    /// DFlash2's vectors for a token as the one before, and as the one after. They stay in the file.
    codebooks: Option<[(Format, Blocks); 2]>,
}

impl DFlash {
    /// What the graph has in front of the names of a drafter's tensors. See [`Checkpoint::joined`].
    pub const PREFIX: &str = "dflash.";
    /// The index of the graph's output that [`scores`](Self::scores) reads.
    pub const OUTPUT: &str = "draft_candidates";
    /// A longer block is drafted as one of this length.
    pub(super) const MAX_TOKENS: usize = MAX_DRAFT_TOKENS + 1;

    /// Whether a file holds one.
    pub fn is_in(checkpoint: &Checkpoint) -> bool {
        checkpoint.architecture().starts_with(SCOPE)
            || checkpoint.metadata().keys().any(|key| key.starts_with("dflash_config."))
    }

    /// Adds the output: each slot's best logits, their ids, and its vector for the selector.
    pub(super) fn new<'g>(
        root: Scope<'g>,
        source: &Source<'_>,
        cfg: &Config,
        [hidden, logits]: [Value<'g>; 2],
    ) -> Result<Self> {
        let (s, vocabulary) = (root.child(SCOPE), logits.shape().width());
        let size = |key: &str, default: usize| setting(key, key, |key| source.size_or(key, default));
        let mask = match source.checkpoint.metadata().get("tokenizer.ggml.mask_token_id")? {
            Some(mask) => mask,
            None => setting("mask_token_id", "mask_token_id", |key| {
                source.checkpoint.metadata().require(&source.spelling(key))
            })?,
        };
        ensure!((mask as usize) < vocabulary, "its mask, {mask}, is outside the vocabulary of {vocabulary}");
        let windows = cfg.sights.iter().filter_map(|sight| sight.window());
        let block = windows.fold(size("block_size", 16)?.min(Self::MAX_TOKENS), usize::min);
        ensure!(block > 1, "a block of one token leaves nothing to draft");

        let candidates = size("selector_top_k", USUAL_CANDIDATES)?.min(MAX_CANDIDATES).min(vocabulary);
        let (best, ids) = (top_k(logits.within(s), candidates), Vec::from_iter((0..vocabulary).map(|id| id as f32)));
        let (mut row, mut codebooks) = (logits.gather(best).concat(s.constant(&ids).gather(best)), None);
        if s.has("selector_hidden.weight") {
            let rank = size("selector_rank", 0)?;
            let codebook = |name: &str| -> Result<_> {
                let weight = source.find(name)?;
                let (shape, is_table) = (weight.shape, weight.format.band_rows() == 1);
                ensure!(
                    shape.axes() == [vocabulary, rank] && is_table,
                    "{name} is {shape}; expected a table of [{vocabulary}, {rank}]"
                );
                Ok((weight.format, weight.blocks(source.checkpoint)?))
            };
            codebooks = Some([codebook("selector_predecessor.weight")?, codebook("selector_successor.weight")?]);
            row = row.concat(s.linear("selector_hidden", hidden, rank));
        }
        s.output(DFlash::OUTPUT, row);
        Ok(Self { block, mask, candidates, row_width: row.shape().width(), codebooks })
    }

    /// Of that output.
    pub fn row_width(&self) -> usize {
        self.row_width
    }

    /// One slot's candidates with their scores, from its row of the output and the token before it.
    pub fn scores(&self, row: &[f32], before: u32) -> Vec<(u32, f32)> {
        let (logits, rest) = row.split_at(self.candidates);
        let (ids, hidden) = rest.split_at(self.candidates);
        let mut scores = Vec::from_iter(ids.iter().map(|&id| id as u32).zip(logits.iter().copied()));
        let Some([predecessors, successors]) = &self.codebooks else { return scores };
        let vector = |(format, table): &(Format, Blocks), id: u32| {
            let (bytes, mut floats) = (format.row_bytes(hidden.len()), vec![0.0; hidden.len()]);
            format.decode(&table.read(id as usize * bytes..(id as usize + 1) * bytes), &mut floats);
            floats
        };
        let query = Vec::from_iter(vector(predecessors, before).iter().zip(hidden).map(|(a, b)| a * b));
        for (id, score) in &mut scores {
            *score += vector(successors, *id).iter().zip(&query).map(|(a, b)| a * b).sum::<f32>();
        }
        scores
    }
}
