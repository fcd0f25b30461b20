//! The reference backend: every node's plain definition, in order, with no fusion and no threads.

use std::time::Instant;

use crate::Sampler;
use tensorweld_codegen::sampling::{Sample, SamplingParams};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{Batch, DType, Graph, NodeId, Op, Primitive, Rows};
use tensorweld_ops::evaluate_row;

use crate::host::StateLayout;
use crate::host::{Fallback, HostState};
use tensorweld_codegen::Constants;
use tensorweld_codegen::is_computed;
use tensorweld_codegen::{Ceilings, Executor, KvCacheType, Observation, Result, StateItem};

/// Runs a lowered graph slowly. Every faster backend is tested against it.
pub struct Reference {
    graph: Graph,
    constants: Constants,
    /// For each node, its anchor if it is one.
    anchors: Vec<Option<Fallback>>,
    state: HostState,
    /// The rows of each node that is still needed.
    values: Vec<Vec<f32>>,
    observation: Option<Observation>,
}

impl Reference {
    /// Loads a lowered graph for batches of up to `batch` tokens. Matrices stay mapped in the checkpoint's layout.
    pub fn load(graph: Graph, checkpoint: &Checkpoint, cache: KvCacheType, batch: usize) -> Result<Self> {
        Ok(Self {
            constants: Constants::evaluate(&graph, checkpoint)?,
            anchors: graph
                .ids()
                .map(|id| Fallback::new(&graph, id, checkpoint))
                .collect::<std::result::Result<_, _>>()?,
            state: HostState::new(StateLayout::of(&graph, graph.states(), cache, batch)),
            values: vec![Vec::new(); graph.ids().len()],
            observation: None,
            graph,
        })
    }

    /// Runs a forward pass in which `supply` gives each computed node its rows. It may call for the node's definition,
    /// which works from the rows that the operands were given.
    pub fn run_with(
        &mut self,
        batch: &Batch,
        mut supply: impl FnMut(NodeId, &mut dyn FnMut() -> Vec<f32>) -> Vec<f32>,
    ) {
        let mut clock = Instant::now();
        let mut steps = 0..;
        self.state.begin(batch);
        for id in self.graph.ids() {
            let step = is_computed(&self.graph, id).then(|| steps.next()).flatten();
            if self.graph[id].entry != batch.entry || self.graph[id].ty.rows == Rows::Shared {
                continue;
            }
            let mut compute = || self.evaluate(id, batch);
            self.values[id.index()] = if step.is_some() { supply(id, &mut compute) } else { compute() };
            for input in self.graph.inputs(id) {
                if self.graph.users(input).max() == Some(id) && !self.graph.is_output(input) {
                    self.values[input.index()] = Vec::new();
                }
            }
            if let Some((observation, step)) = self.observation.as_mut().zip(step) {
                if observation.wanted.contains(&id) {
                    observation.values.insert(id, self.values[id.index()].clone());
                }
                observation.lap(step, &mut clock);
            }
        }
    }

    /// The floats of a shared value. Those of state and of a packed weight are empty.
    pub fn constant(&self, id: NodeId) -> &[f32] {
        self.constants.get(id)
    }

    /// Computes a node's rows from those of its operands.
    fn evaluate(&mut self, id: NodeId, batch: &Batch) -> Vec<f32> {
        let Self { graph, constants, anchors, state, values, .. } = self;
        let ty = graph[id].ty;
        let inputs = graph.inputs(id);
        let whole =
            |id: NodeId| if graph[id].ty.rows == Rows::Shared { constants.get(id) } else { &values[id.index()] };
        let primitive_row = |primitive: Primitive, row: usize| {
            let operand = |&input: &NodeId| {
                let own = graph[input].ty;
                let row = if own.rows == Rows::Shared { 0 } else { row };
                (&whole(input)[row * own.width()..][..own.width()], own.shape)
            };
            evaluate_row(primitive, &inputs.iter().map(operand).collect::<Vec<_>>(), ty.shape)
        };
        match (&graph[id].op, &anchors[id.index()]) {
            (Op::Input(input, _), _) => batch.input(*input).to_vec(),
            (Op::Row(primitive), _) => {
                (0..batch.rows(ty.rows)).flat_map(|row| primitive_row(*primitive, row)).collect()
            }
            (_, Some(anchor)) if batch.rows(ty.rows) > 0 => {
                let mut output = vec![0.0; if ty.dtype == DType::State { 0 } else { batch.rows(ty.rows) * ty.width() }];
                let operands: Vec<&[f32]> = inputs.iter().map(|&input| whole(input)).collect();
                anchor.run(
                    batch,
                    &operands,
                    graph.state_of(id).map(|declaration| state.view(declaration)),
                    &mut output,
                    None,
                );
                output
            }
            _ => Vec::new(),
        }
    }
}

impl Executor for Reference {
    fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        self.state.reserve(slots, pages)
    }

    fn run(&mut self, batch: &Batch) -> Result<()> {
        self.run_with(batch, |_, compute| compute());
        Ok(())
    }

    fn observe(&mut self, observation: &Observation) -> Result<()> {
        self.observation = Some(observation.clone());
        Ok(())
    }

    fn take_observations(&mut self, _: &Batch) -> Result<Vec<Observation>> {
        Ok(Vec::from_iter(self.observation.take()))
    }

    fn ceilings(&mut self) -> Result<Vec<Ceilings>> {
        Ok(Vec::new())
    }

    fn output(&mut self, name: &str) -> Result<&[f32]> {
        Ok(&self.values[self.graph.output(name)?.index()])
    }

    fn sample(&mut self, output: &str, params: &[SamplingParams], samples: &mut [Sample]) -> Result<()> {
        Sampler::default().sample_rows(self.output(output)?, params, samples);
        Ok(())
    }

    fn copy_state(&mut self, from: StateItem, to: usize) -> Result<()> {
        self.state.copy(from, to);
        Ok(())
    }

    fn read_state(&mut self, item: StateItem, out: &mut Vec<u8>) -> Result<()> {
        self.state.read(item, out);
        Ok(())
    }

    fn write_state(&mut self, item: StateItem, bytes: &mut &[u8]) -> Result<()> {
        self.state.write(item, bytes)
    }
}
