//! Computes the values that are the same for every token, once, at load.

use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Graph, NodeId, Op, Result, Rows};
use tensorweld_ops::evaluate_row;

/// The floats of each shared node that is read as floats. Weights that are only read packed are left alone.
pub struct Constants(Vec<Vec<f32>>);

impl Constants {
    /// Reads the small weights, and evaluates the primitives over them.
    pub fn evaluate(graph: &Graph, checkpoint: &Checkpoint) -> Result<Self> {
        let mut values: Vec<Vec<f32>> = Vec::new();
        for id in graph.ids() {
            let ty = graph[id].ty;
            values.push(match &graph[id].op {
                Op::Constant(constant) => constant.values.to_vec(),
                Op::Weight(weight) if read_as_floats(graph, id) => {
                    let bytes = weight.bytes(checkpoint)?;
                    let mut floats = vec![0.0; ty.width()];
                    weight.format.decode(&bytes, &mut floats);
                    bytes.release();
                    floats
                }
                Op::Row(primitive) if ty.rows == Rows::Shared => {
                    let operand = |input: NodeId| (values[input.index()].as_slice(), graph[input].ty.shape);
                    evaluate_row(*primitive, &graph.inputs(id).into_iter().map(operand).collect::<Vec<_>>(), ty.shape)
                }
                _ => Vec::new(),
            });
        }
        Ok(Self(values))
    }

    /// The floats of a shared node. They are empty for state and for weights that are only read packed.
    pub fn get(&self, id: NodeId) -> &[f32] {
        &self.0[id.index()]
    }
}

/// Whether some user of this weight needs it decoded.
fn read_as_floats(graph: &Graph, id: NodeId) -> bool {
    graph.users(id).any(|user| match &graph[user].op {
        Op::Anchor(anchor) => {
            graph.inputs(user).iter().enumerate().any(|(operand, &input)| input == id && !anchor.reads_packed(operand))
        }
        _ => true,
    })
}
