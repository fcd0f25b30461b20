//! How draws reach the kernels: a header for each row of a pass, and then the rows' penalties.

use cubecl::prelude::*;
use tensorweld_codegen::sampling::SamplingParams;

use super::ROWS;

const HEADER_WORDS: usize = 10;
/// Id, factor and offset.
const PENALTY_WORDS: usize = 3;
/// With a score below minus this, a token cannot win with any noise, and its mass rounds to nothing.
const HOPELESS: f32 = 23.0;

/// The words of one pass, on the host.
pub(super) struct Requests {
    vocabulary: usize,
    words: Vec<u32>,
}

impl Requests {
    /// There is room for one row that penalises every token.
    pub fn most_words(vocabulary: usize) -> usize {
        ROWS * HEADER_WORDS + vocabulary * PENALTY_WORDS
    }

    pub fn new(vocabulary: usize) -> Self {
        Self { vocabulary, words: Vec::with_capacity(Self::most_words(vocabulary)) }
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    /// Takes as many draws as fit, for the rows of logits from `first_row`, and returns how many.
    pub fn pack(&mut self, first_row: usize, draws: &[SamplingParams]) -> usize {
        self.words.clear();
        self.words.resize(ROWS * HEADER_WORDS, 0);
        for (row, draw) in draws.iter().take(ROWS).enumerate() {
            if row > 0 && self.words.len() + draw.penalties.len() * PENALTY_WORDS > Self::most_words(self.vocabulary) {
                return row;
            }
            let header = self.header(first_row + row, draw);
            self.words[row * HEADER_WORDS..][..HEADER_WORDS].copy_from_slice(&header);
            let penalties = draw.penalties.iter();
            self.words.extend(penalties.flat_map(|it| [it.id, it.factor.to_bits(), it.offset.to_bits()]));
        }
        draws.len().min(ROWS)
    }

    /// The fields of a [`Request`].
    fn header(&self, row: usize, draw: &SamplingParams) -> [u32; HEADER_WORDS] {
        let greedy = draw.temperature == 0.0;
        let SamplingParams { temperature, top_k, top_p, min_p, .. } =
            if greedy { SamplingParams { temperature: 1.0, min_p: 1.0, ..SamplingParams::GREEDY } } else { *draw };
        // Within this range, no product in the kernels overflows.
        let temperature = temperature.clamp(1e-30, 1e30);
        let gap_of_score = |score: f32| (score.abs().min(HOPELESS) * temperature).to_bits();
        [
            row as u32,
            self.words.len() as u32,
            draw.penalties.len() as u32,
            temperature.recip().to_bits(),
            gap_of_score(HOPELESS),
            if top_k < self.vocabulary { top_k as u32 } else { 0 },
            top_p.to_bits(),
            gap_of_score(min_p.ln()),
            u32::from(!greedy),
            draw.noise.key(),
        ]
    }
}

/// One row's draw, in a kernel. A token's *gap* is how far its logit lies below the highest.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Request {
    /// Which row of the logits.
    pub row: usize,
    first_penalty: usize,
    penalties: usize,
    /// 1 / temperature.
    pub sharpness: f32,
    /// No token with a wider gap matters.
    pub hopeless_gap: f32,
    /// 0, or less than the vocabulary.
    pub top_k: u32,
    pub top_p: f32,
    /// The widest gap that min-p keeps. A greedy draw keeps only ties, and has no noise.
    pub min_p_gap: f32,
    pub noisy: bool,
    pub noise_key: u32,
}

#[cube]
impl Request {
    /// The request of this cube's row.
    pub fn read(words: &Array<u32>) -> Request {
        let at = CUBE_POS_X as usize * HEADER_WORDS;
        Request {
            row: words[at] as usize,
            first_penalty: words[at + 1] as usize,
            penalties: words[at + 2] as usize,
            sharpness: f32::reinterpret(words[at + 3]),
            hopeless_gap: f32::reinterpret(words[at + 4]),
            top_k: words[at + 5],
            top_p: f32::reinterpret(words[at + 6]),
            min_p_gap: f32::reinterpret(words[at + 7]),
            noisy: words[at + 8] != 0,
            noise_key: words[at + 9],
        }
    }

    /// The log of a token's probability over the likeliest one's. Hopeless tokens share one score, far below the rest.
    pub fn score(&self, gap: f32) -> f32 {
        -gap.min(2.0 * self.hopeless_gap) * self.sharpness
    }

    /// The logit of token `id` after its penalty, if bisection finds one.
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
            let (factor, offset) = (f32::reinterpret(words[at + 1]), f32::reinterpret(words[at + 2]));
            result = select(words[at] == id, select(logit > 0.0, logit / factor, logit * factor) - offset, logit);
        }
        result
    }
}
