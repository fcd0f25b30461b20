//! How sampling parameters reach the kernels: as a header for each row of a launch, and then the rows' penalties.

use std::iter::Peekable;

use cubecl::prelude::*;
use tensorweld_codegen::sampling::{MAX_ALTERNATIVES, SamplingParams, Scoring};

/// What a row gives if its logits are not numbers.
pub(super) const NO_TOKEN: u32 = u32::MAX;
/// Finite logits are clamped to this size. Twice it stands for NaN or +∞, and minus twice it for −∞, so that no
/// arithmetic meets a value that fast-math may mishandle.
pub(super) const MAX_LOGIT: f32 = 1e37;
/// The most rows that one launch samples.
pub(super) const MAX_GROUP_ROWS: usize = 64;
const HEADER_WORDS: usize = size_of::<Header>() / 4;
/// The words of a penalty: its token id, its factor and its offset.
const PENALTY_WORDS: usize = 3;
/// With a score below minus this, a token cannot win with any noise, and its probability rounds to nothing.
const NEGLIGIBLE_SCORE: f32 = 23.0;

/// The fields of a [`RowParams`], as the host writes them.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Header {
    row: u32,
    first_penalty: u32,
    penalties: u32,
    inverse_temperature: f32,
    negligible_gap: f32,
    top_k: u32,
    top_p: f32,
    min_p_gap: f32,
    noisy: u32,
    noise_key: u32,
    scored_token: u32,
}

/// The sampling parameters of one launch, packed into words on the host.
pub(super) struct PackedParams {
    vocabulary: usize,
    /// The most rows in a launch.
    max_rows: usize,
    rows: usize,
    words: Vec<u32>,
}

impl PackedParams {
    /// The size of the buffer, which has space for one row that penalises every token.
    pub fn max_words(vocabulary: usize) -> usize {
        MAX_GROUP_ROWS * HEADER_WORDS + vocabulary * PENALTY_WORDS
    }

    pub fn new(vocabulary: usize, max_rows: usize) -> Self {
        Self { vocabulary, max_rows, rows: 0, words: Vec::with_capacity(Self::max_words(vocabulary)) }
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    /// The number of rows that were last packed.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Packs the parameters of as many rows as fit, each of which comes with its index among the logits.
    pub fn pack_sampling<'p>(&mut self, rows: &mut Peekable<impl Iterator<Item = (usize, &'p SamplingParams<'p>)>>) {
        self.clear();
        while let Some((row, params)) = rows.next_if(|(_, params)| self.has_room(params.penalties.len())) {
            self.push_header(self.header(row, params));
            let penalties = params.penalties.iter();
            self.words
                .extend(penalties.flat_map(|penalty| [penalty.id, penalty.factor.to_bits(), penalty.offset.to_bits()]));
        }
    }

    /// Packs the like for log-probabilities. Their alternatives are what top-k keeps, however unlikely.
    pub fn pack_scoring(&mut self, rows: &mut Peekable<impl Iterator<Item = (usize, Scoring)>>) {
        self.clear();
        while let Some((row, Scoring { token, alternatives })) = rows.next_if(|_| self.has_room(0)) {
            let plain = self.header(row, &SamplingParams { temperature: 1.0, ..SamplingParams::GREEDY });
            self.push_header(Header {
                top_k: alternatives.clamp(1, MAX_ALTERNATIVES.min(self.vocabulary)) as u32,
                min_p_gap: 4.0 * MAX_LOGIT,
                noisy: 0,
                scored_token: token.unwrap_or(NO_TOKEN),
                ..plain
            });
        }
    }

    fn clear(&mut self) {
        self.rows = 0;
        self.words.clear();
        self.words.resize(self.max_rows * HEADER_WORDS, 0);
    }

    fn has_room(&self, penalties: usize) -> bool {
        let words = self.words.len() + penalties * PENALTY_WORDS;
        self.rows == 0 || (self.rows < self.max_rows && words <= Self::max_words(self.vocabulary))
    }

    fn push_header(&mut self, header: Header) {
        self.words[self.rows * HEADER_WORDS..][..HEADER_WORDS].copy_from_slice(bytemuck::cast_slice(&[header]));
        self.rows += 1;
    }

    fn header(&self, row: usize, row_params: &SamplingParams) -> Header {
        let greedy = row_params.temperature == 0.0;
        let SamplingParams { temperature, top_k, top_p, min_p, .. } = if greedy {
            SamplingParams { temperature: 1.0, min_p: 1.0, ..SamplingParams::GREEDY }
        } else {
            *row_params
        };
        // Within this range, no product in the kernels overflows.
        let temperature = temperature.clamp(1e-30, 1e30);
        let gap_of_score = |score: f32| score.abs().min(NEGLIGIBLE_SCORE) * temperature;
        Header {
            row: row as u32,
            first_penalty: self.words.len() as u32,
            penalties: row_params.penalties.len() as u32,
            inverse_temperature: temperature.recip(),
            negligible_gap: gap_of_score(NEGLIGIBLE_SCORE),
            top_k: if top_k < self.vocabulary { top_k as u32 } else { 0 },
            top_p,
            min_p_gap: gap_of_score(min_p.ln()),
            noisy: u32::from(!greedy),
            noise_key: row_params.noise.key(),
            scored_token: NO_TOKEN,
        }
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
    /// The token whose log-probability is wanted, or [`NO_TOKEN`] for the sampled one.
    pub scored_token: u32,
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
            scored_token: words[at + 10],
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
