//! A pass over an input on tensor cores, for all the products that read it.
//!
//! The next stage is copied to shared memory in the background. Its weights wait in registers.

use cubecl::prelude::*;

use super::{Shape, Workspace, end_split};
use crate::definition::UNITS;
use crate::intrinsics::{await_copies, start_copy};
use crate::kernels::product::activations::{STAGE_QUADS, Stage, Stages};
use crate::kernels::product::block::{Block, Selection};
use crate::kernels::product::engines::Share;
use crate::kernels::product::piece::Product;
use crate::kernels::product::tensor_core::{self, Eight, ROWS, Span};
use crate::kernels::quads::filled;

/// Appends this unit's totals of each product.
#[cube]
pub(super) fn multiply(
    products: &Sequence<Product>,
    share: &Share,
    block: &Block,
    one: f32,
    work: &Workspace,
    totals: &mut Sequence<Array<f32>>,
    #[comptime] shape: Shape,
) {
    let (lead, count, earlier) = (&products[0], products.len(), totals.len());
    let (spec, rows) = (comptime![lead.spec], comptime![shape.rows()]);
    let (last, length) = (comptime![spec.stages.count() - 1], comptime![spec.split_stages()]);
    let (mut sums, mut next) = (Sequence::<Array<f32>>::new(), Sequence::<Array<u32>>::new());
    #[unroll]
    for index in 0..count {
        let product = &products[index];
        totals.push(filled::<f32>(0.0f32, share.size()));
        sums.push(filled::<f32>(0.0f32, share.size()));
        next.push(Array::<u32>::new(comptime![shape.plane_tiles * product.spec.lane_words()]));
    }
    copy_stage(lead, block, work, 0usize, rows);
    fetch_weights(products, share, 0usize, &mut next);

    let mut split_last = comptime![length - 1].runtime();
    for stage in 0..comptime![last + 1] {
        let mut loaded = Sequence::<Sequence<Sequence<u32>>>::new();
        #[unroll]
        for index in 0..count {
            let product = &products[index];
            loaded.push(snapshot(&next[index], shape.plane_tiles, comptime![product.spec.lane_words()]));
        }
        // After the barrier, the compiler would save registers by putting these requests off.
        fetch_weights(products, share, (stage + 1).min(last), &mut next);
        await_copies();
        sync_cube();
        if stage < last {
            copy_stage(lead, block, work, stage + 1, rows);
        }
        let stages = comptime![Stages::Staged { rows }];
        let x = Stage { quads: work.staged.to_slice(), block: block.clone(), index: stage % 2, uses: 1usize, stages };
        add_spans(products, &loaded, &x, share, &mut sums);
        if stage == split_last {
            split_last = (stage + length).min(last);
            #[unroll]
            for index in 0..count {
                end_split(sums.index_mut(index), totals.index_mut(comptime![earlier + index]), one, share.size());
            }
        }
    }
    sync_cube();
}

/// Starts to copy a stage to its turn. The units of a row take its quads in turns, so each keeps one address.
#[cube]
fn copy_stage(product: &Product, block: &Block, work: &Workspace, stage: usize, #[comptime] rows: usize) {
    let (team, spec) = (comptime![UNITS / rows], comptime![product.spec]);
    let (row, member) = (UNIT_POS_X as usize / team, UNIT_POS_X as usize % team);
    let from = (block.row(row) / spec.uses * comptime![spec.stages.count()] + stage) * STAGE_QUADS + member;
    let to = (stage % 2 * rows + row) * STAGE_QUADS + member;
    #[unroll]
    for nth in 0..comptime![STAGE_QUADS.div_ceil(team)] {
        let further = comptime![nth * team];
        if member + further < STAGE_QUADS && row < rows {
            start_copy(&work.staged, &product.input, to as u32, from as u32, comptime![further as u32]);
        }
    }
}

#[cube]
fn fetch_weights(products: &Sequence<Product>, share: &Share, span: usize, to: &mut Sequence<Array<u32>>) {
    let tiles = share.tiles.len();
    #[unroll]
    for index in 0..products.len() {
        let product = &products[index];
        let (loaded, words) = (tensor_core::load(&product.matrix, span, share), comptime![product.spec.lane_words()]);
        #[unroll]
        for at in 0..comptime![tiles * words] {
            to.index_mut(index)[at] = loaded[comptime![at / words]][comptime![at % words]];
        }
    }
}

/// Adds a span of each product on tensor cores, reading each eight rows once.
#[cube]
fn add_spans(
    products: &Sequence<Product>,
    loaded: &Sequence<Sequence<Sequence<u32>>>,
    x: &Stage,
    share: &Share,
    sums: &mut Sequence<Array<f32>>,
) {
    let (rows, is_listed) = (share.rows.len(), comptime![x.block.selection == Selection::Listed]);
    let mut spans = Sequence::<Span>::new();
    #[unroll]
    for index in 0..products.len() {
        spans.push(Span::unpack(&products[index].matrix, loaded[index].clone()));
    }
    #[unroll]
    for nth in 0..comptime![rows / 2] {
        // Most experts have too few rows to fill a block.
        if !is_listed || nth == 0 || share.rows[comptime![2 * nth]] / ROWS * ROWS <= x.block.more {
            let eight = Eight::read(x, share, true, nth, 0usize);
            #[unroll]
            for index in 0..products.len() {
                let product = &products[index];
                spans[index].add(&product.matrix, &eight, share, sums.index_mut(index), comptime![product.spec.group]);
            }
        }
    }
}

/// The words of each tile, as values that the next request does not overwrite.
#[cube]
fn snapshot(weights: &Array<u32>, #[comptime] count: usize, #[comptime] words: usize) -> Sequence<Sequence<u32>> {
    let mut tiles = Sequence::<Sequence<u32>>::new();
    #[unroll]
    for tile in 0..count {
        let mut loaded = Sequence::<u32>::new();
        #[unroll]
        for word in 0..words {
            loaded.push(weights[comptime![tile * words + word]]);
        }
        tiles.push(loaded);
    }
    tiles
}
