//! The probes of flash attention: one for each shape of attention in a model.

use tensorweld_codegen::{Result, Rounding, fuse, lower};
use tensorweld_graph::{Builder, Error, Input, Weight, Weights};
use tensorweld_ops::{append_latents, append_within, top_k};

use super::probe::Probe;
use crate::kernels::attention::AttentionShape;
use crate::lowering::flash_shapes;
use crate::{Compiled, Settings};

/// The tokens of a probe, which are enough to cross the end of the first KV chunk.
const ROWS: usize = 300;
const MAX_KV_HEADS: usize = 2;
/// Sparse attention selects at most this many keys, from among the first [`CANDIDATES`].
const MAX_SELECTED: usize = 80;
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

/// A probe of one shape of attention, with fewer heads. Its queries, keys and values are slices of the input.
fn probe(shape: AttentionShape, settings: Settings) -> Result<Probe> {
    let page = shape.page;
    let kv_heads = page.heads.min(MAX_KV_HEADS);
    let heads = shape.heads / page.heads * kv_heads;
    let widths = [heads * shape.key_width, kv_heads * (page.key_width + page.value_width), CANDIDATES];

    let builder = Builder::new(&NoWeights);
    let scope = builder.root();
    let [queries, rows, scores] = scope.input(Input::Vectors(widths.iter().sum())).split(widths);
    let rows = rows.reshape(&[kv_heads, page.key_width + page.value_width]);
    let history = if page.key_width == 0 {
        append_latents(scope, page.extent, rows)
    } else {
        let [keys, values] = rows.split([page.key_width, page.value_width]);
        append_within(scope, page.extent, keys, values)
    };
    let chosen = shape.selected.map(|selected| top_k(scores, selected.min(MAX_SELECTED)));
    let attended = shape.settings.over(queries.reshape(&[heads, shape.key_width]), history, chosen);
    // The row max that may follow the values can be that of no key at all, which would dwarf every error.
    let result = attended.slice(0..shape.value_width);

    Ok(Probe {
        name: format!("attention with keys of {} and values of {}", shape.key_width, shape.value_width),
        fused: fuse(lower(&builder.finish(&[("result", result)])?, None, Rounding::None)?),
        settings: Settings { batch: ROWS, context: ROWS, cache: page.element, ..settings },
        depends_on_batching: shape.settings.sees_ahead,
    })
}
