//! A pass over an input. The next stage waits in registers.

use cubecl::prelude::*;

use super::{PLANE_ROWS, ROWS, Workspace, end_split};
use crate::definition::{Quad, UNITS};
use crate::kernels::matmul::Engine;
use crate::kernels::matmul::activations::{STAGE_QUADS, Stage, Stages};
use crate::kernels::matmul::block::Block;
use crate::kernels::matmul::engines::{Share, add_dots, add_floats};
use crate::kernels::matmul::piece::Product;
use crate::kernels::quads::filled;

/// This unit's totals. `own_tile` is the one that its plane unpacks for simdgroup matrices.
#[cube]
pub(super) fn multiply(
    product: &Product,
    share: &Share,
    own_tile: usize,
    block: &Block,
    one: f32,
    work: &Workspace,
) -> Array<f32> {
    let matrix = &product.matrix;
    let spec = comptime![product.spec];
    let rows = comptime![ROWS];
    let (last, quads) = (comptime![spec.stages.count() - 1], comptime![spec.stages.quads()]);
    let (mut totals, mut sums) = (filled::<f32>(0.0f32, share.size()), filled::<f32>(0.0f32, share.size()));
    let (mut staged, mut next) = (work.staged, Array::<Quad<u32>>::new(comptime![(rows * quads).div_ceil(UNITS)]));
    fetch(&product.stage(block, 0usize), &mut next, rows);

    for stage in 0..comptime![last + 1] {
        let turn = stage % work.turns;
        #[unroll]
        for nth in 0..comptime![(rows * quads).div_ceil(UNITS)] {
            let at = UNIT_POS_X as usize + nth * UNITS;
            if at < rows * quads {
                staged[(turn * rows + at / quads) * STAGE_QUADS + at % quads] = next[nth];
            }
        }
        sync_cube();
        fetch(&product.stage(block, (stage + 1).min(last)), &mut next, rows);

        let stages = comptime![Stages::Staged { rows }];
        let x = Stage { quads: staged.to_slice(), block: block.clone(), index: turn, uses: 1usize, stages };
        if comptime![spec.engine == Engine::Simdgroup] {
            work.halves.add(matrix, &x, stage, own_tile, share, &mut sums, spec.group);
        } else if share.rows[0] / PLANE_ROWS * PLANE_ROWS <= block.more {
            // Most experts have too few rows for all planes.
            if comptime![spec.engine == Engine::Dots] {
                add_dots(matrix, &x, stage, share, &mut sums, spec.group, false);
            } else {
                add_floats(matrix, &x, stage, share, &mut sums, false);
            }
        }
        if (stage + 1) % comptime![spec.split_stages()] == 0 || stage == last {
            end_split(&mut sums, &mut totals, one, share.size());
        }
        if comptime![work.turns == 1] {
            sync_cube();
        }
    }
    sync_cube();
    totals
}

/// Requests this unit's part of a stage.
#[cube]
fn fetch(x: &Stage, to: &mut Array<Quad<u32>>, #[comptime] rows: usize) {
    let quads = comptime![x.stages.quads()];
    #[unroll]
    for nth in 0..comptime![(rows * quads).div_ceil(UNITS)] {
        let at = (UNIT_POS_X as usize + nth * UNITS).min(rows * quads - 1);
        to[nth] = x.quad(at / quads, at % quads);
    }
}
