//! Runs an anchor's reference over a whole step, one segment at a time.

use std::sync::Arc;

use tensorweld_formats::{Bytes, Checkpoint};
use tensorweld_graph::{
    Anchor, Batch, Call, DType, Graph, Matrix, NodeId, Op, Operand, Result, StateRef, Type, Weight,
};

use super::StateView;

/// An anchor node, with the mapped bytes of the weights that it reads packed.
pub(crate) struct Fallback {
    anchor: Arc<dyn Anchor>,
    types: Vec<Type>,
    packed: Vec<Option<(Weight, Bytes)>>,
    result: Type,
}

impl Fallback {
    /// `None` unless the node is an anchor.
    pub fn new(graph: &Graph, id: NodeId, checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let Op::Anchor(anchor) = &graph[id].op else { return Ok(None) };
        let map = |(operand, input): (usize, NodeId)| {
            let weight = graph[input].op.weight().filter(|_| anchor.reads_packed(operand));
            weight.map(|weight| Ok((weight.clone(), weight.bytes(checkpoint)?))).transpose()
        };
        let packed = graph.inputs(id).into_iter().enumerate().map(map).collect::<Result<_>>()?;
        Ok(Some(Self { anchor: anchor.clone(), types: graph.input_types(id), packed, result: graph[id].ty }))
    }

    /// `inputs` and `output` hold the rows of every segment.
    pub fn run(&self, batch: &Batch, inputs: &[&[f32]], mut state: Option<StateView<'_>>, output: &mut [f32]) {
        for segment in batch.segments() {
            let words = |ty: Type| {
                let (rows, width) = (segment.rows(ty.rows), if ty.dtype == DType::State { 0 } else { ty.width() });
                rows.start * width..rows.end * width
            };
            let operand = |at: usize| match &self.packed[at] {
                Some((weight, bytes)) => Operand::Packed(Matrix { weight, bytes }),
                None if self.types[at].dtype == DType::State => Operand::State,
                None => Operand::Words(&inputs[at][words(self.types[at])]),
            };
            let operands: Vec<Operand> = (0..inputs.len()).map(operand).collect();
            let output = &mut output[words(self.result)];
            let mut call = |state: StateRef<'_>| {
                self.anchor.reference(Call { segment, types: &self.types, operands: &operands, state, output });
            };
            match &mut state {
                Some(view) => view.lend(batch, segment, call),
                None => call(StateRef::None),
            }
        }
    }
}
