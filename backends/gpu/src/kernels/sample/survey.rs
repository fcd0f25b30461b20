//! The wide kernel: a cube for each block of each row.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Reduction;

use super::BLOCK;
use super::noise::noise;
use super::request::Request;
use crate::definition::{Definition, Kernel, Quad};
use crate::kernels::team::Teams;

/// Finite logits are clamped to this size. Twice it stands for NaN or +∞, and minus twice it for −∞, so that no
/// arithmetic meets a value that fast-math may mishandle.
pub(super) const LARGEST_LOGIT: f32 = 1e37;

/// Writes the penalised logits, padded to whole blocks, and a summary of each block: its highest logit and, with scores
/// measured from that, its mass and its highest score plus noise.
#[derive(Debug)]
pub(super) struct Survey {
    pub vocabulary: usize,
}

impl Kernel for Survey {
    fn name(&self) -> &'static str {
        "sample_survey"
    }

    fn describe(&self) -> String {
        format!("penalties, and summaries of {} blocks of logits", self.vocabulary.div_ceil(BLOCK))
    }

    fn define(&self, definition: &mut Definition) {
        let (requests, logits) = (definition.buffer(Access::Constant), definition.buffer(Access::Read));
        let (penalised, summaries) = (definition.buffer(Access::Write), definition.buffer(Access::Write));
        let plane = definition.target.plane;
        survey::expand(definition.scope(), requests, logits, penalised, summaries, self.vocabulary, plane);
    }
}

#[cube]
fn survey(
    requests: &Array<u32>,
    logits: &Array<f32>,
    penalised: &mut Array<f32>,
    summaries: &mut Array<Quad<f32>>,
    #[comptime] vocabulary: usize,
    #[comptime] plane: usize,
) {
    let (request, teams) = (Request::read(requests), Teams::new(plane));
    let block = CUBE_POS_X as usize * comptime![vocabulary.div_ceil(BLOCK)] + CUBE_POS_Y as usize;
    let id = CUBE_POS_Y as usize * BLOCK + UNIT_POS_X as usize;
    let mut logit = f32::new(comptime![-2.0 * LARGEST_LOGIT]);
    if id < vocabulary {
        logit = tame(logits[request.row * vocabulary + id]);
        if logit.abs() <= LARGEST_LOGIT {
            logit = tame(request.penalise(requests, id as u32, logit));
        }
    }
    penalised[block * BLOCK + UNIT_POS_X as usize] = logit;

    let highest = teams.fold(logit, BLOCK, Reduction::Max);
    let score = request.score(highest - logit);
    let mut summary = Quad::<f32>::new(highest);
    summary[1] = teams.fold(score.exp(), BLOCK, Reduction::Sum);
    summary[2] = teams.fold(score + noise(&request, id as u32), BLOCK, Reduction::Max);
    if UNIT_POS_X == 0 {
        summaries[block] = summary;
    }
}

/// See [`LARGEST_LOGIT`].
#[cube]
fn tame(logit: f32) -> f32 {
    let bits = u32::reinterpret(logit);
    let stand_in = select(bits == 0xff80_0000u32, -2.0f32, 2.0f32) * LARGEST_LOGIT;
    let finite = (bits & 0x7fff_ffffu32) < 0x7f80_0000u32;
    select(finite, logit.clamp(comptime![-LARGEST_LOGIT], LARGEST_LOGIT), stand_in)
}
