//! Rotates what attention caches, which spreads outliers over their neighbours before they are rounded to few bits.

use std::collections::HashMap;

use tensorweld_graph::{Graph, NodeId, Op, Primitive, Result};
use tensorweld_ops::{Append, Attend, AttendLatents};

/// Wider blocks spread little more.
const MOST_BLOCK: usize = 256;

/// Keys and queries take one Hadamard transform, which leaves their products alone. Values take another, which
/// attention's result undoes. A cache that another op reads, such as an indexer's, stays as it is.
pub fn rotate_cache(graph: &Graph) -> Result<Graph> {
    let block = |widths: &[usize]| widths.iter().map(|width| 1 << width.trailing_zeros()).fold(MOST_BLOCK, usize::min);
    // For keys and for values, of each declaration.
    let mut blocks = HashMap::<NodeId, [usize; 2]>::new();
    for id in graph.ids() {
        let (op, widths) = (&graph[id].op, || [graph[graph.inputs(id)[0]].ty, graph[id].ty].map(|ty| ty.shape.last()));
        if op.anchor::<Attend>().is_some() {
            blocks.extend(graph.state_of(id).map(|state| (state, widths().map(|width| block(&[width])))));
        } else if op.anchor::<AttendLatents>().is_some() {
            blocks.extend(graph.state_of(id).map(|state| (state, [block(&widths()); 2])));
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
                rotate(rotated, mixed, values)
            }
        }
    })
}
