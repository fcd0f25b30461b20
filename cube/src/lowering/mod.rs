//! Turns fused steps into launches, for one bound on their rows.

mod anchors;
mod attention;
mod catalogue;
pub(crate) mod operands;
mod products;
pub(crate) mod state;

pub(crate) use attention::flash_shapes;
pub(crate) use catalogue::Catalogue;
use state::StateLayout;
use tensorweld_codegen::{Bounds, Fused, Program, Step, Work};
use tensorweld_devices::Grid;
use tensorweld_graph::{DType, Graph, NodeId, Result, Rows, ensure};

use crate::Settings;
use crate::definition::Kernel;
use crate::kernels::rows::RowProgram;
use crate::weights::{Place, Store};

/// The most cubes on an axis of a launch.
pub(crate) const MOST_CUBES: usize = 65_535;

/// The words of [`Operand::Counters`].
pub(crate) const MAX_COUNTERS: usize = 1 << 14;

/// What is bound to a kernel after the table.
#[derive(Debug, Clone)]
pub(crate) enum Operand {
    /// An input of the graph, a constant, or a step's result.
    Value(NodeId),
    Stored(Place),
    /// Every bank of a declaration.
    State(NodeId),
    Scratch,
    /// The scratch from this byte on.
    ScratchFrom(usize),
    /// [`MAX_COUNTERS`] words that are zero when a launch starts, and again when it ends.
    Counters,
}

#[derive(Debug, Clone)]
pub(crate) struct Launch {
    /// An index into the catalogue.
    pub kernel: usize,
    pub operands: Vec<Operand>,
    pub grid: Grid,
}

/// Memory that lasts for one step of a plan.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Scratch {
    pub bytes: usize,
    /// What it needs besides for each page of the longest sequence.
    pub page_bytes: usize,
}

/// The launches of each step.
pub(crate) struct Launches {
    pub steps: Vec<Vec<Launch>>,
    pub scratch: Scratch,
}

pub(crate) struct Lowering<'a> {
    pub settings: Settings,
    pub bounds: Bounds,
    pub graph: &'a Graph,
    pub store: &'a Store,
    pub state: &'a StateLayout,
    pub catalogue: &'a mut Catalogue,
    pub scratch: Scratch,
}

impl Lowering<'_> {
    pub fn lower(mut self, fused: &Fused) -> Result<Launches> {
        let steps = fused.steps.iter().map(|step| match &step.work {
            Work::Rows(_) if step.writes.is_empty() => Ok(Vec::new()),
            Work::Rows(program) => self.row_program(step, program).map(|launch| vec![launch]),
            Work::Products(units) => self.products(step, units),
            Work::Anchor(id) => self.anchor(step, *id),
            Work::Receive | Work::Send => Ok(Vec::new()),
        });
        let steps: Vec<Vec<Launch>> = steps.collect::<Result<_>>()?;
        for (step, launches) in fused.steps.iter().zip(&steps) {
            let fits = launches.iter().flat_map(|launch| launch.grid.fixed).all(|cubes| cubes as usize <= MOST_CUBES);
            ensure!(fits, "{} is too wide for a GPU's grid; use --device cpu", step.name);
        }
        Ok(Launches { steps, scratch: self.scratch })
    }

    fn bound(&self, axis: Rows) -> usize {
        if axis == Rows::Outputs { self.bounds.outputs } else { self.bounds.tokens }
    }

    /// A launch of `cubes` for each row of `step`.
    fn launch(&mut self, kernel: impl Kernel + 'static, step: &Step, operands: Vec<Operand>, cubes: usize) -> Launch {
        let grid = Grid { count: usize::from(step.rows == Rows::Outputs), rows_per_cube: 1, fixed: [cubes as u32, 1] };
        Launch { kernel: self.catalogue.add(Box::new(kernel)), operands, grid }
    }

    /// A step's reads and then its writes. State that is written is among the reads.
    fn operands(&self, step: &Step) -> Vec<Operand> {
        let is_state = |id: &NodeId| self.graph[*id].ty.dtype == DType::State;
        let read = |id: &NodeId| match self.graph.state_of(*id).filter(|_| is_state(id)) {
            Some(declaration) => Operand::State(declaration),
            None => Operand::Value(*id),
        };
        step.reads.iter().chain(step.writes.iter().filter(|id| !is_state(id))).map(read).collect()
    }

    fn row_program(&mut self, step: &Step, program: &Program) -> Result<Launch> {
        let (kernel, bound) = (RowProgram::new(program, step.rows, self.settings.target)?, self.bound(step.rows));
        let mut operands = self.operands(step);
        if kernel.scratch_bytes() > 0 {
            operands.push(Operand::Scratch);
            self.scratch.bytes = self.scratch.bytes.max(bound * kernel.scratch_bytes());
        }
        // Many rows fill the device by themselves.
        let cubes = if bound <= Bounds::FEW { kernel.most_cubes() } else { 1 };
        Ok(self.launch(kernel, step, operands, cubes))
    }
}
