//! The first kernel of sampling: a cube for each block of logits of each row applies the penalties and summarises the
//! block.

use cubecl::prelude::*;
use tensorweld_driver::Access;
use tensorweld_graph::Reduction;

use super::noise::noise;
use super::params::{MAX_LOGIT, RowParams};
use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::kernels::subwarp::SubWarps;

/// The logits in a block.
pub(super) const BLOCK_LOGITS: usize = UNITS;

/// Writes the penalised logits, padded to whole blocks, and a summary of each block. That is a quad with the block's
/// maximum logit and, with scores measured from that, its probability mass and its highest score plus noise.
#[derive(Debug)]
pub(super) struct SummariseBlocks {
    pub vocabulary: usize,
}

impl Kernel for SummariseBlocks {
    fn name(&self) -> &'static str {
        "sample_summarise"
    }

    fn describe(&self) -> String {
        format!("penalties, and summaries of {} blocks of logits", self.vocabulary.div_ceil(BLOCK_LOGITS))
    }

    fn define(&self, definition: &mut Definition) {
        let packed_params = definition.buffer(Access::Constant);
        let logits = definition.buffer(Access::Read);
        let penalised = definition.buffer(Access::Write);
        let summaries = definition.buffer(Access::Write);
        let plane = definition.target.plane;
        summarise::expand(definition.scope(), packed_params, logits, penalised, summaries, self.vocabulary, plane);
    }
}

#[cube]
fn summarise(
    packed_params: &Array<u32>,
    logits: &Array<f32>,
    penalised: &mut Array<f32>,
    summaries: &mut Array<Quad<f32>>,
    #[comptime] vocabulary: usize,
    #[comptime] plane: usize,
) {
    let params = RowParams::read(packed_params);
    let subwarps = SubWarps::new(plane);
    let block = CUBE_POS_X as usize * comptime![vocabulary.div_ceil(BLOCK_LOGITS)] + CUBE_POS_Y as usize;
    let id = CUBE_POS_Y as usize * BLOCK_LOGITS + UNIT_POS_X as usize;
    let mut logit = f32::new(comptime![-2.0 * MAX_LOGIT]);
    if id < vocabulary {
        logit = sanitise(logits[params.row * vocabulary + id]);
        if logit.abs() <= MAX_LOGIT {
            logit = sanitise(params.penalise(packed_params, id as u32, logit));
        }
    }
    penalised[block * BLOCK_LOGITS + UNIT_POS_X as usize] = logit;

    let max_logit = subwarps.reduce(logit, BLOCK_LOGITS, Reduction::Max);
    let score = params.score(max_logit - logit);
    let mut summary = Quad::<f32>::new(max_logit);
    summary[1] = subwarps.reduce(score.exp(), BLOCK_LOGITS, Reduction::Sum);
    summary[2] = subwarps.reduce(score + noise(&params, id as u32), BLOCK_LOGITS, Reduction::Max);
    if UNIT_POS_X == 0 {
        summaries[block] = summary;
    }
}

/// Clamps a finite logit, and replaces any other by its stand-in. See [`MAX_LOGIT`].
#[cube]
fn sanitise(logit: f32) -> f32 {
    let bits = u32::reinterpret(logit);
    let stand_in = select(bits == 0xff80_0000u32, -2.0f32, 2.0f32) * MAX_LOGIT;
    let finite = (bits & 0x7fff_ffffu32) < 0x7f80_0000u32;
    select(finite, logit.clamp(comptime![-MAX_LOGIT], MAX_LOGIT), stand_in)
}
