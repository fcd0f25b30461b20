//! Rotates what attention puts in a quantised KV cache, which spreads outliers over their neighbours before rounding.

use std::collections::HashMap;

use tensorweld_graph::{Graph, NodeId, Op, Primitive, Result};
use tensorweld_ops::{Append, Attend};

/// The widest Hadamard block. Wider ones spread little more.
const MAX_BLOCK: usize = 256;

/// The sizes of the Hadamard transforms of one KV cache. A size of 1 is no transform.
#[derive(Clone, Copy)]
struct Blocks {
    keys: usize,
    values: usize,
}

/// Puts Hadamard transforms around attention.
///
/// Keys and queries take one transform, which leaves their dot products alone. Values take another, which is undone on
/// attention's result. A cache that another op reads, such as an indexer's, stays as it is.
pub fn rotate_cache(graph: &Graph) -> Result<Graph> {
    let blocks_by_cache = block_sizes(graph);
    graph.rewrite(|rotated, id, inputs| {
        let node = &graph[id];
        let mut inputs = inputs.to_vec();
        let cache = graph.state_of(id).filter(|&declaration| declaration != id);
        let Some(blocks) = cache.and_then(|declaration| blocks_by_cache.get(&declaration)) else {
            return rotated.add(&node.name, node.op.clone(), &inputs);
        };
        let apply = |rotated: &mut Graph, primitive: Primitive, operands: &[NodeId]| {
            rotated.add(&format!("{}.{}", node.name, primitive.name()), Op::Row(primitive), operands)
        };
        let rotate = |rotated: &mut Graph, x: NodeId, block: usize| match block {
            1 => Ok(x),
            _ => apply(rotated, Primitive::Hadamard { block }, &[x]),
        };

        if node.op.anchor::<Append>().is_some() {
            for (operand, block) in inputs[1..].iter_mut().zip([blocks.keys, blocks.values]) {
                *operand = rotate(rotated, *operand, block)?;
            }
            return rotated.add(&node.name, node.op.clone(), &inputs);
        }

        inputs[0] = rotate(rotated, inputs[0], blocks.keys)?;
        let attended = rotated.add(&node.name, node.op.clone(), &inputs)?;
        let trailer_len = node.op.anchor::<Attend>().map_or(0, Attend::trailer);
        if trailer_len == 0 {
            return rotate(rotated, attended, blocks.values);
        }
        // A partial result ends in its row max and row sum, which are not rotated.
        let value_dim = node.ty.shape.last() - trailer_len;
        let values = apply(rotated, Primitive::Slice { axis: 1, start: 0, length: value_dim }, &[attended])?;
        let trailer = apply(rotated, Primitive::Slice { axis: 1, start: value_dim, length: trailer_len }, &[attended])?;
        let values = rotate(rotated, values, blocks.values)?;
        apply(rotated, Primitive::Concat { axis: 1 }, &[values, trailer])
    })
}

/// The transforms of each cache that attention reads, by its declaration.
fn block_sizes(graph: &Graph) -> HashMap<NodeId, Blocks> {
    let largest_dividing =
        |dims: &[usize]| dims.iter().map(|dim| 1 << dim.trailing_zeros()).fold(MAX_BLOCK, usize::min);
    let mut blocks_by_cache = HashMap::new();
    for id in graph.ids() {
        let Some(attend) = graph[id].op.anchor::<Attend>() else { continue };
        let types = graph.input_types(id);
        let [key_dim, value_dim] = attend.widths(types[0], types[1]);
        let blocks = if attend.value_width.is_some() {
            // A latent is both key and value, so one transform must suit both.
            let block = largest_dividing(&[key_dim, value_dim, types[1].shape.last()]);
            Blocks { keys: block, values: block }
        } else {
            Blocks { keys: largest_dividing(&[key_dim]), values: largest_dividing(&[value_dim]) }
        };
        blocks_by_cache.extend(graph.state_of(id).map(|declaration| (declaration, blocks)));
    }
    blocks_by_cache
}
