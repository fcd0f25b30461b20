//! How sampling parameters reach the kernels: as a header for each row of a launch, and then the rows' penalties.

use cubecl::prelude::*;
use tensorweld_codegen::sampling::SamplingParams;

/// The most rows that one launch samples.
pub(super) const MAX_ROWS: usize = 16;
const HEADER_WORDS: usize = 10;
/// The words of a penalty: its token id, its factor and its offset.
const PENALTY_WORDS: usize = 3;
/// With a score below minus this, a token cannot win with any noise, and its probability rounds to nothing.
const NEGLIGIBLE_SCORE: f32 = 23.0;

/// The sampling parameters of one launch, packed into words on the host.
pub(super) struct PackedParams {
    vocabulary: usize,
    words: Vec<u32>,
}

impl PackedParams {
    /// The size of the buffer, which has space for one row that penalises every token.
    pub fn max_words(vocabulary: usize) -> usize {
        MAX_ROWS * HEADER_WORDS + vocabulary * PENALTY_WORDS
    }

    pub fn new(vocabulary: usize) -> Self {
        Self { vocabulary, words: Vec::with_capacity(Self::max_words(vocabulary)) }
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    /// Packs as many rows' parameters as fit, for the rows of logits from `first_row` on, and returns how many.
    pub fn pack(&mut self, first_row: usize, params: &[SamplingParams]) -> usize {
        self.words.clear();
        self.words.resize(MAX_ROWS * HEADER_WORDS, 0);
        for (row, row_params) in params.iter().take(MAX_ROWS).enumerate() {
            if row > 0
                && self.words.len() + row_params.penalties.len() * PENALTY_WORDS > Self::max_words(self.vocabulary)
            {
                return row;
            }
            let header = self.header(first_row + row, row_params);
            self.words[row * HEADER_WORDS..][..HEADER_WORDS].copy_from_slice(&header);
            let penalties = row_params.penalties.iter();
            self.words
                .extend(penalties.flat_map(|penalty| [penalty.id, penalty.factor.to_bits(), penalty.offset.to_bits()]));
        }
        params.len().min(MAX_ROWS)
    }

    /// The fields of a [`RowParams`], in order.
    fn header(&self, row: usize, row_params: &SamplingParams) -> [u32; HEADER_WORDS] {
        let greedy = row_params.temperature == 0.0;
        let SamplingParams { temperature, top_k, top_p, min_p, .. } = if greedy {
            SamplingParams { temperature: 1.0, min_p: 1.0, ..SamplingParams::GREEDY }
        } else {
            *row_params
        };
        // Within this range, no matmul in the kernels overflows.
        let temperature = temperature.clamp(1e-30, 1e30);
        let gap_of_score = |score: f32| (score.abs().min(NEGLIGIBLE_SCORE) * temperature).to_bits();
        [
            row as u32,
            self.words.len() as u32,
            row_params.penalties.len() as u32,
            temperature.recip().to_bits(),
            gap_of_score(NEGLIGIBLE_SCORE),
            if top_k < self.vocabulary { top_k as u32 } else { 0 },
            top_p.to_bits(),
            gap_of_score(min_p.ln()),
            u32::from(!greedy),
            row_params.noise.key(),
        ]
    }
}

/// One row's sampling parameters, in a kernel. A token's *gap* is how far its logit lies below the row's maximum.
#[derive(CubeType, Clone, Copy)]
pub(super) struct RowParams {
    /// The row of the logits.
    pub row: usize,
    /// The word at which the row's penalties start. They are sorted by token id.
    first_penalty: usize,
    penalties: usize,
    pub inverse_temperature: f32,
    /// No token with a wider gap matters.
    pub negligible_gap: f32,
    /// The `k` of top-k, which is less than the vocabulary, or 0 if there is no such filter.
    pub top_k: u32,
    pub top_p: f32,
    /// The widest gap that min-p keeps. Greedy sampling keeps only ties, and has no noise.
    pub min_p_gap: f32,
    pub noisy: bool,
    pub noise_key: u32,
}

#[cube]
impl RowParams {
    /// Reads the parameters of this cube's row.
    pub fn read(words: &Array<u32>) -> RowParams {
        let at = CUBE_POS_X as usize * HEADER_WORDS;
        RowParams {
            row: words[at] as usize,
            first_penalty: words[at + 1] as usize,
            penalties: words[at + 2] as usize,
            inverse_temperature: f32::reinterpret(words[at + 3]),
            negligible_gap: f32::reinterpret(words[at + 4]),
            top_k: words[at + 5],
            top_p: f32::reinterpret(words[at + 6]),
            min_p_gap: f32::reinterpret(words[at + 7]),
            noisy: words[at + 8] != 0,
            noise_key: words[at + 9],
        }
    }

    /// A token's *score*: the log of its probability relative to the likeliest token's. Negligible tokens share one
    /// score, far below the rest.
    pub fn score(&self, gap: f32) -> f32 {
        -gap.min(2.0 * self.negligible_gap) * self.inverse_temperature
    }

    /// The logit of token `id` after its penalty, if a binary search finds one.
    pub fn penalise(&self, words: &Array<u32>, id: u32, logit: f32) -> f32 {
        let mut result = logit;
        let mut at = self.first_penalty;
        let mut count = self.penalties;
        while count > 1 {
            let half = count / 2;
            if words[at + half * PENALTY_WORDS] <= id {
                at += half * PENALTY_WORDS;
            }
            count -= half;
        }
        if count == 1 {
            let factor = f32::reinterpret(words[at + 1]);
            let offset = f32::reinterpret(words[at + 2]);
            result = select(words[at] == id, select(logit > 0.0, logit / factor, logit * factor) - offset, logit);
        }
        result
    }
}
