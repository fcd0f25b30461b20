//! Turns fused steps into launches, for one bound on their rows.

mod anchors;
mod attention;
mod catalogue;
mod matmuls;
mod merges;
pub(crate) mod operands;
mod rows;
pub(crate) mod state;

pub(crate) use attention::flash_shapes;
pub(crate) use catalogue::Catalogue;
use merges::Fate;
pub(crate) use merges::Merges;
use rows::OfferedTail;
use state::StateLayout;
use tensorweld_codegen::{Bucket, Fused, Step, Work};
use tensorweld_driver::Grid;
use tensorweld_graph::{DType, Graph, NodeId, Result, Rows, ensure};

use crate::Settings;
use crate::definition::Kernel;
use crate::kernels::rows::Tail;
use crate::weights::{Place, Store};

/// The most cubes on an axis of a launch.
pub(crate) const MAX_CUBES: usize = 65_535;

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
    pub merges: Merges,
}

pub(crate) struct Lowering<'a> {
    settings: Settings,
    bounds: Bucket,
    graph: &'a Graph,
    store: &'a Store,
    state: &'a StateLayout,
    catalogue: &'a mut Catalogue,
    scratch: Scratch,
    /// What the step being lowered may take, if its kernel can have a tail.
    offered_tail: Option<OfferedTail>,
}

impl<'a> Lowering<'a> {
    pub fn new(
        settings: Settings,
        bounds: Bucket,
        graph: &'a Graph,
        store: &'a Store,
        state: &'a StateLayout,
        catalogue: &'a mut Catalogue,
    ) -> Self {
        Self { settings, bounds, graph, store, state, catalogue, scratch: Scratch::default(), offered_tail: None }
    }

    pub fn lower(mut self, fused: &Fused) -> Result<Launches> {
        let mut merges = self.merge(fused)?;
        let mut steps = Vec::new();
        for (at, step) in fused.steps.iter().enumerate() {
            let (guest, tail) = self.tail_after(&merges, at)?.unzip();
            self.offered_tail = tail;
            steps.push(match (&merges.fates[at], &step.work) {
                (Fate::Rows(rows), _) => self.row_program(step, rows)?,
                (Fate::Plain, Work::Matmuls(units)) => self.matmuls(step, units)?,
                (Fate::Plain, &Work::Anchor(id)) => self.anchor(step, id)?,
                (Fate::Uncombined, &Work::Anchor(id)) => vec![self.attend_uncombined(step, id)?],
                _ => Vec::new(),
            });
            if let Some(guest) = guest.filter(|_| self.offered_tail.is_none()) {
                merges.absorb(guest, at);
            }
        }
        for (step, launches) in fused.steps.iter().zip(&steps) {
            let fits = launches.iter().flat_map(|launch| launch.grid.fixed).all(|cubes| cubes as usize <= MAX_CUBES);
            ensure!(fits, "{} is too wide for a GPU's grid; use --device cpu", step.name);
        }
        Ok(Launches { steps, scratch: self.scratch, merges })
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
        let values = step.writes.iter().filter(|&&id| self.graph[id].ty.dtype != DType::State);
        step.reads.iter().chain(values).map(|&id| self.operand(id)).collect()
    }

    fn operand(&self, id: NodeId) -> Operand {
        let declaration = self.graph.state_of(id).filter(|_| self.graph[id].ty.dtype == DType::State);
        declaration.map_or(Operand::Value(id), Operand::State)
    }

    /// Takes the tail that is on offer, if there is one, and adds its operands to the launch's.
    fn take_tail(&mut self, operands: &mut Vec<Operand>) -> Option<Tail> {
        let offered = self.offered_tail.take()?;
        operands.extend(offered.operands);
        Some(offered.tail)
    }
}
