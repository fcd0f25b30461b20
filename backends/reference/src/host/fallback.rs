//! Runs an anchor's reference, or a CPU kernel from outside, over a whole batch, one segment at a time.

use std::sync::Arc;

use tensorweld_formats::{Bytes, Checkpoint};
use tensorweld_graph::{
    Anchor, Batch, Call, DType, Graph, Matrix, NodeId, Op, Operand, Result, Segment, StateKind, StateRef, Threads,
    Type, Weight,
};

use super::{StateView, log};

/// An anchor node, with the mapped bytes of the weights that it reads packed.
pub struct Fallback {
    anchor: Arc<dyn Anchor>,
    types: Vec<Type>,
    packed: Vec<Option<(Weight, Bytes)>>,
    result: Type,
}

impl Fallback {
    /// Maps an anchor node's packed weights. It gives `None` for any other node.
    pub fn new(graph: &Graph, id: NodeId, checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let Op::Anchor(anchor) = &graph[id].op else { return Ok(None) };
        let map = |(operand, input): (usize, NodeId)| {
            let weight = graph[input].op.weight().filter(|_| anchor.reads_packed(operand));
            weight.map(|weight| Ok((weight.clone(), weight.bytes(checkpoint)?))).transpose()
        };
        let packed = graph.inputs(id).into_iter().enumerate().map(map).collect::<Result<_>>()?;
        Ok(Some(Self { anchor: anchor.clone(), types: graph.input_types(id), packed, result: graph[id].ty }))
    }

    /// Tells the system that its weights are tables, of which it reads a few rows.
    pub fn with_scattered_reads(self) -> Self {
        for (_, bytes) in self.packed.iter().flatten() {
            bytes.expect_scattered_reads();
        }
        self
    }

    /// Whether the op brings a CPU kernel of its own.
    pub fn has_kernel(&self) -> bool {
        self.anchor.cpu_kernel().is_some()
    }

    /// Runs the anchor on each segment of a batch. `inputs` and `output` hold the rows of every segment. Given threads,
    /// it runs the op's own kernel if there is one.
    pub fn run(
        &self,
        batch: &Batch,
        inputs: &[&[f32]],
        mut state: Option<StateView<'_>>,
        output: &mut [f32],
        mut threads: Option<&mut dyn Threads>,
    ) {
        let mut compute = |call: Call<'_, '_>| match self.anchor.cpu_kernel().zip(threads.as_deref_mut()) {
            Some((kernel, threads)) => kernel.run(call, threads),
            None => self.anchor.reference(call),
        };
        let mut call = |segment: &Segment, inputs: &[&[f32]], state: StateRef<'_>, output: &mut [f32]| {
            self.call(segment, inputs, state, output, &mut compute);
        };
        for segment in batch.segments() {
            match &mut state {
                None => call(segment, inputs, StateRef::None, output),
                Some(view) if view.state.kind == StateKind::Recurrent => {
                    self.scan(segment, inputs, view, output, &mut call)
                }
                Some(view) => view.lend(batch, segment, |state| call(segment, inputs, state, output)),
            }
        }
    }

    /// Runs an anchor with recurrent state. Accepted drafts are replayed and committed tokens run on the state itself,
    /// and draft tokens on a copy.
    fn scan(
        &self,
        segment: &Segment,
        inputs: &[&[f32]],
        view: &mut StateView<'_>,
        output: &mut [f32],
        call: &mut impl FnMut(&Segment, &[&[f32]], StateRef<'_>, &mut [f32]),
    ) {
        let (value, logged) = view.value_and_log(segment.slot);
        let &Segment { position, replay, .. } = segment;
        let part = |tokens, position| Segment { tokens, position, drafts: 0, replay: 0, ..segment.clone() };
        if replay > 0 {
            let inputs = log::operands(logged, &self.types, inputs);
            let mut unused = vec![0.0; replay * self.result.width()];
            call(&part(0..replay, position - replay), &inputs, StateRef::Value(value), &mut unused);
        }
        let committed = segment.committed();
        if !committed.is_empty() {
            call(&part(committed.clone(), position), inputs, StateRef::Value(value), output);
        }
        if segment.drafts > 0 {
            let rest = part(committed.end..segment.tokens.end, position + committed.len());
            call(&rest, inputs, StateRef::Value(&mut value.to_vec()), output);
            log::keep(logged, &self.types, inputs, segment);
        }
    }

    /// Cuts one segment's rows out of the operands and the result, and computes them.
    fn call(
        &self,
        segment: &Segment,
        inputs: &[&[f32]],
        state: StateRef<'_>,
        output: &mut [f32],
        compute: &mut impl FnMut(Call<'_, '_>),
    ) {
        let words = |ty: Type| {
            let rows = segment.rows(ty.rows);
            let width = if ty.dtype == DType::State { 0 } else { ty.width() };
            rows.start * width..rows.end * width
        };
        let operand = |index: usize| match &self.packed[index] {
            Some((weight, bytes)) => Operand::Packed(Matrix { weight, bytes }),
            None if self.types[index].dtype == DType::State => Operand::State,
            None => Operand::Words(&inputs[index][words(self.types[index])]),
        };
        let operands: Vec<Operand> = (0..inputs.len()).map(operand).collect();
        let output = &mut output[words(self.result)];
        compute(Call::new(segment, &self.types, &operands, state, output));
    }
}
