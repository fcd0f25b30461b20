//! The kernel for log-probabilities: a cube for each row finds its log-softmax and its likeliest tokens.
//!
//! It follows a second launch of [`SummariseBlocks`](super::summarise::SummariseBlocks), with no penalties and a
//! temperature of one.

use cubecl::prelude::*;
use tensorweld_codegen::sampling::{LogSoftmax, MAX_ALTERNATIVES, Scores};
use tensorweld_driver::Access;
use tensorweld_graph::Reduction;

use super::choose::{RowStats, find_max_gap, gather};
use super::params::{MAX_LOGIT, NO_TOKEN, RowParams};
use super::select::{CandidateList, Selector};
use super::summarise::BLOCK_LOGITS;
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::kernels::subwarp::SubWarps;

// The words of a row's result. Each alternative is an id, and the bits of its logit.
const ROW_MAX: usize = 0;
const ROW_SUM: usize = 1;
const SCORED_LOGIT: usize = 2;
const ALTERNATIVES: usize = 4;
pub(super) const SCORE_WORDS: usize = ALTERNATIVES + 2 * MAX_ALTERNATIVES;

/// A value below every logit's stand-in, and below every negated id.
const LOWEST: f32 = -3.0 * MAX_LOGIT;

/// Reads a row's result, which has this many alternatives. It gives `None` if the logits were not numbers.
pub(super) fn unpack_scores(words: &[u32], alternatives: usize) -> Option<Scores> {
    let logit =
        |bits: u32| Some(f32::from_bits(bits)).filter(|&logit| logit >= -MAX_LOGIT).unwrap_or(f32::NEG_INFINITY);
    let row_max = Some(f32::from_bits(words[ROW_MAX])).filter(|row_max| row_max.abs() <= MAX_LOGIT)?;
    let pairs = words[ALTERNATIVES..].as_chunks().0.iter().take(alternatives);
    Some(Scores {
        softmax: LogSoftmax { row_max, log_sum: f32::from_bits(words[ROW_SUM]).ln() },
        logit: logit(words[SCORED_LOGIT]),
        likeliest: pairs.map(|&[id, bits]| (id, logit(bits))).collect(),
    })
}

/// Writes [`SCORE_WORDS`] for each row. Its buffers are the packed parameters, the padded logits, the summaries, the
/// candidates, the sampled tokens and the results.
#[derive(Debug)]
pub(super) struct ScoreRow {
    pub vocabulary: usize,
}

impl Kernel for ScoreRow {
    fn name(&self) -> &'static str {
        "sample_score"
    }

    fn describe(&self) -> String {
        format!("log-softmax, and up to {MAX_ALTERNATIVES} likeliest tokens")
    }

    fn define(&self, definition: &mut Definition) {
        let packed_params = definition.buffer(Access::Constant);
        let logits = definition.buffer(Access::Read);
        let summaries = definition.buffer(Access::Read);
        let candidates = definition.buffer(Access::Write);
        let tokens = definition.buffer(Access::Read);
        let results = definition.buffer(Access::Write);
        let blocks = self.vocabulary.div_ceil(BLOCK_LOGITS);
        let plane = definition.target.plane;
        score_row::expand(
            definition.scope(),
            packed_params,
            logits,
            summaries,
            candidates,
            tokens,
            results,
            blocks,
            plane,
        );
    }
}

#[cube]
fn score_row(
    packed_params: &Array<u32>,
    logits: &Array<Quad<f32>>,
    summaries: &Array<Quad<f32>>,
    candidates: &mut Array<u32>,
    tokens: &Array<u32>,
    results: &mut Array<u32>,
    #[comptime] blocks: usize,
    #[comptime] plane: usize,
) {
    let params = RowParams::read(packed_params);
    let subwarps = SubWarps::new(plane);
    let row = RowStats::new(&params, &subwarps, summaries, blocks);
    let result = params.row * SCORE_WORDS;
    if UNIT_POS_X == 0 {
        let token = select(params.scored_token == NO_TOKEN, tokens[params.row], params.scored_token);
        results[result + ROW_MAX] = u32::reinterpret(row.max_logit);
        results[result + ROW_SUM] = u32::reinterpret(row.mass);
        results[result + SCORED_LOGIT] =
            u32::reinterpret(logit_of(logits, &row, select(token == NO_TOKEN, 0u32, token)));
    }

    let selector = Selector::new(params, row.mass);
    let max_gap = find_max_gap(&params, &row, &selector, summaries, candidates, blocks);
    let list = gather(&params, &row, max_gap, logits, summaries, candidates, blocks);
    let mut last_logit = f32::new(comptime![-LOWEST]);
    let mut last_id = 0u32;
    for nth in 0..params.top_k as usize {
        last_id = next_likeliest(&subwarps, logits, &row, candidates, list, last_logit, last_id);
        last_logit = logit_of(logits, &row, last_id);
        if UNIT_POS_X == 0 {
            results[result + ALTERNATIVES + 2 * nth] = last_id;
            results[result + ALTERNATIVES + 2 * nth + 1] = u32::reinterpret(last_logit);
        }
    }
}

#[cube]
fn logit_of(logits: &Array<Quad<f32>>, row: &RowStats, id: u32) -> f32 {
    let quad = logits[row.first_block * comptime![BLOCK_LOGITS / 4] + id as usize / 4];
    select(id % 4 < 2, select(id % 2 == 0, quad[0], quad[1]), select(id % 2 == 0, quad[2], quad[3]))
}

/// The best candidate that is worse than the last one. Of equal logits, the lower id is the better.
#[cube]
fn next_likeliest(
    subwarps: &SubWarps,
    logits: &Array<Quad<f32>>,
    row: &RowStats,
    candidates: &Array<u32>,
    list: CandidateList,
    last_logit: f32,
    last_id: u32,
) -> u32 {
    let mut best = f32::new(LOWEST);
    let mut best_id = 0u32;
    for index in range_stepped(UNIT_POS_X as usize, list.length, UNITS) {
        let id = candidates[list.start + 2 * index + 1];
        let logit = logit_of(logits, row, id);
        let is_after_last = logit < last_logit || (logit == last_logit && id > last_id);
        if is_after_last && (logit > best || (logit == best && id < best_id)) {
            best = logit;
            best_id = id;
        }
    }
    let highest = subwarps.reduce(best, UNITS, Reduction::Max);
    u32::cast_from(-subwarps.reduce(select(best == highest, -f32::cast_from(best_id), LOWEST), UNITS, Reduction::Max))
}
