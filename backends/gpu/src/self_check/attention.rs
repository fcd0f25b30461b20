//! The probes of flash attention: one for each shape of attention in a model.

use tensorweld_codegen::{Result, Rounding, fuse, lower};
use tensorweld_graph::{Builder, Error, Input, Weight, Weights};
use tensorweld_ops::{append_latents, append_within, top_k};

use super::Probe;
use crate::kernels::attention::Attention;
use crate::lowering::flash_shapes;
use crate::{Compiled, Settings};

/// Enough to cross the end of the first chunk.
const ROWS: usize = 300;
const MAX_KV_HEADS: usize = 2;
/// A list of chosen rows is cut to this many, which are drawn from the first [`CANDIDATES`].
const MAX_LISTED: usize = 80;
const CANDIDATES: usize = 128;

struct NoWeights;

impl Weights for NoWeights {
    fn find(&self, name: &str) -> tensorweld_graph::Result<Weight> {
        Err(Error(format!("tensor {name} is missing")))
    }
}

pub(super) fn probes(model: &Compiled, settings: Settings) -> Result<Vec<Probe>> {
    flash_shapes(&model.fused, settings).into_iter().map(|shape| probe(shape, settings)).collect()
}

fn probe(shape: Attention, settings: Settings) -> Result<Probe> {
    let page = shape.page;
    let kv_heads = page.heads.min(MAX_KV_HEADS);
    let heads = shape.heads / page.heads * kv_heads;
    let widths = [heads * shape.key_width, kv_heads * (page.key_width + page.value_width), CANDIDATES];

    let builder = Builder::new(&NoWeights);
    let root = builder.root();
    let [queries, rows, scores] = root.input(Input::Vectors(widths.iter().sum())).split(widths);
    let rows = rows.reshape(&[kv_heads, page.key_width + page.value_width]);
    let history = if page.key_width == 0 {
        append_latents(root, page.extent, rows)
    } else {
        let [keys, values] = rows.split([page.key_width, page.value_width]);
        append_within(root, page.extent, keys, values)
    };
    let chosen = shape.listed.map(|listed| top_k(scores, listed.min(MAX_LISTED)));
    let mixed = shape.settings.over(queries.reshape(&[heads, shape.key_width]), history, chosen);
    // A trailer's highest score may be that of no key at all, which would dwarf every error.
    let result = mixed.slice(0..shape.value_width);

    Ok(Probe {
        name: format!("attention with keys of {} and values of {}", shape.key_width, shape.value_width),
        fused: fuse(lower(&builder.finish(&[("result", result)])?, None, Rounding::None)?),
        settings: Settings { batch: ROWS, context: ROWS, cache: page.element, ..settings },
        sees_steps: shape.settings.sees_ahead,
    })
}
