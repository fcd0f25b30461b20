//! Rotates what attention caches, which spreads outliers over their neighbours before they are rounded to few bits.

use std::collections::HashMap;

use tensorweld_graph::{Graph, NodeId, Op, Primitive, Result};
use tensorweld_ops::{Append, Attend};

/// Wider blocks spread little more.
const MAX_BLOCK: usize = 256;

/// Keys and queries take one Hadamard transform, which leaves their matmuls alone. Values take another, which
/// attention's result undoes. A cache that another op reads, such as an indexer's, stays as it is.
pub fn rotate_cache(graph: &Graph) -> Result<Graph> {
    let block = |widths: &[usize]| widths.iter().map(|width| 1 << width.trailing_zeros()).fold(MAX_BLOCK, usize::min);
    // For keys and for values, of each declaration.
    let mut blocks = HashMap::<NodeId, [usize; 2]>::new();
    for id in graph.ids() {
        if let Some(attend) = graph[id].op.anchor::<Attend>() {
            let types = graph.input_types(id);
            let [keys, values] = attend.widths(types[0], types[1]);
            let own = match attend.value_width {
                None => [block(&[keys]), block(&[values])],
                Some(_) => [block(&[keys, values, types[1].shape.last()]); 2],
            };
            blocks.extend(graph.state_of(id).map(|state| (state, own)));
        }
    }
    graph.rewrite(|rotated, id, inputs| {
        let (name, op, mut inputs) = (&graph[id].name, &graph[id].op, inputs.to_vec());
        let rotate = |rotated: &mut Graph, x: NodeId, block: usize| match block {
            1 => Ok(x),
            _ => rotated.add(&format!("{name}.hadamard"), Op::Row(Primitive::Hadamard { block }), &[x]),
        };
        match graph.state_of(id).filter(|&state| state != id).and_then(|state| blocks.get(&state)) {
            None => rotated.add(name, op.clone(), &inputs),
            Some(&blocks) if op.anchor::<Append>().is_some() => {
                for (part, block) in inputs[1..].iter_mut().zip(blocks) {
                    *part = rotate(rotated, *part, block)?;
                }
                rotated.add(name, op.clone(), &inputs)
            }
            Some(&[keys, values]) => {
                inputs[0] = rotate(rotated, inputs[0], keys)?;
                let mixed = rotated.add(name, op.clone(), &inputs)?;
                let (width, trailer) = (graph[id].ty.shape.last(), op.anchor::<Attend>().map_or(0, Attend::trailer));
                if trailer == 0 {
                    return rotate(rotated, mixed, values);
                }
                let mut slice = |start, length| {
                    rotated.add(
                        &format!("{name}.slice"),
                        Op::Row(Primitive::Slice { axis: 1, start, length }),
                        &[mixed],
                    )
                };
                let (results, trailer) = (slice(0, width - trailer)?, slice(width - trailer, trailer)?);
                let results = rotate(rotated, results, values)?;
                rotated.add(&format!("{name}.concat"), Op::Row(Primitive::Concat { axis: 1 }), &[results, trailer])
            }
        }
    })
}
