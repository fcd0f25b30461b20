//! Chooses the kernel of each anchor, and makes the launches of those that need no module of their own.

use tensorweld_codegen::{Bucket, Step};
use tensorweld_graph::{Error, GpuKernel, Graph, NodeId, Op, Result, ensure};
use tensorweld_ops::{self as ops, BuiltinAnchor};

use super::context::Lowering;
use super::launch::{Launch, Operand};
use crate::custom::Custom;
use crate::kernels::banks::Banking;
use crate::kernels::gather::{CopyRows, Embed, LookUp, RowSource};
use crate::kernels::pool::Pool;
use crate::kernels::routing::TopK;
use crate::kernels::scan::{PrefillScan, Scan};

/// In prefill, the scan has a cube on the x axis for each this many rows, and those cubes share out the segments.
const SCAN_ROWS_PER_CUBE: u32 = 32;

/// The kernel that runs an anchor on a GPU, with what the anchor says about it.
pub(crate) enum AnchorKernel {
    Append,
    Attention,
    CausalConv {
        spacing: usize,
    },
    ChooseKeys {
        k: usize,
    },
    CopyRows(RowSource),
    Embed,
    LookUp,
    /// No kernel: the executor passes the rows between ranks.
    Message,
    Pool,
    Scan(ops::ScanShape),
    TopK {
        k: usize,
    },
    /// The kernel that an op from outside brings.
    Custom(GpuKernel),
}

impl AnchorKernel {
    /// The kernel for the anchor `id`, or `None` if a GPU has none. Both lowering and `GpuBackend::supports` ask here.
    pub fn choose(graph: &Graph, id: NodeId) -> Option<Self> {
        let op = &graph[id].op;
        let Some(builtin) = BuiltinAnchor::of(op) else {
            let Op::Anchor(anchor) = op else { return None };
            return anchor.gpu_kernel(&graph.input_types(id)).map(Self::Custom);
        };
        Some(match builtin {
            BuiltinAnchor::Append(_) => Self::Append,
            BuiltinAnchor::Attend(_) => Self::Attention,
            BuiltinAnchor::CausalConv(conv) => Self::CausalConv { spacing: conv.spacing },
            BuiltinAnchor::ChooseKeys(choose) => Self::ChooseKeys { k: choose.k },
            BuiltinAnchor::Earlier(earlier) => Self::CopyRows(RowSource::Earlier(earlier.lag)),
            BuiltinAnchor::Embed(_) => Self::Embed,
            BuiltinAnchor::JoinRows(join) => Self::CopyRows(RowSource::Outputs(join.run)),
            BuiltinAnchor::LookUp(_) => Self::LookUp,
            BuiltinAnchor::Pool(_) => Self::Pool,
            BuiltinAnchor::ReceiveFromRank(_) | BuiltinAnchor::SendToRanks(_) => Self::Message,
            BuiltinAnchor::Scan(scan) => Self::Scan(scan.shape(&graph.input_types(id))),
            BuiltinAnchor::SelectRows(_) => Self::CopyRows(RowSource::Outputs(1)),
            BuiltinAnchor::TopK(top_k) => Self::TopK { k: top_k.k },
            // The table of n-grams stays in the file, so the CPU looks it up.
            BuiltinAnchor::NGrams(_) => return None,
            // Fusion gives these steps of their own kinds, and never an anchor's step.
            BuiltinAnchor::Linear(_) | BuiltinAnchor::Lora(_) => return None,
        })
    }
}

impl Lowering<'_> {
    /// The launches of the step that runs the anchor `id`.
    pub(super) fn anchor(&mut self, step: &Step, id: NodeId) -> Result<Vec<Launch>> {
        let Op::Anchor(anchor) = &self.graph[id].op else { unreachable!("it is an anchor's step") };
        let op = anchor.name();
        let name = &step.name;
        let kernel = AnchorKernel::choose(self.graph, id);
        let no_kernel = || Error(format!("op {op} of {name} has no GPU kernel; use --device cpu"));
        let types = self.graph.input_types(id);
        let operands = self.operands(step);
        let launch = match kernel.ok_or_else(no_kernel)? {
            AnchorKernel::Attention => return self.attend(step, id),
            AnchorKernel::ChooseKeys { k } => return self.choose_keys(step, id, k),
            AnchorKernel::Embed => return Ok(self.embed(step)),
            AnchorKernel::Message => return Ok(Vec::new()),
            AnchorKernel::Append => self.append(step, id),
            AnchorKernel::Scan(shape) => self.scan(step, shape, self.banking(id)),
            AnchorKernel::CausalConv { .. } => unreachable!("merging puts every convolution in a row program"),
            AnchorKernel::CopyRows(source) => {
                let kernel = CopyRows { width: types[0].width(), source };
                self.launch(kernel, step, operands, kernel.cubes())
            }
            AnchorKernel::LookUp => {
                let [_, ids, width] = types[1].shape.padded();
                self.launch(LookUp { ids, width, axis: step.rows }, step, operands, 1)
            }
            AnchorKernel::Pool => {
                let [block, parts, width] = types[2].shape.padded();
                let kernel = Pool { block, parts, width, recent: self.banking(id) };
                self.launch(kernel, step, operands, kernel.cubes())
            }
            AnchorKernel::TopK { k } => {
                self.launch(TopK { width: types[0].width(), k, axis: step.rows }, step, operands, 1)
            }
            AnchorKernel::Custom(kernel) => {
                let is_plain =
                    types.iter().enumerate().all(|(index, ty)| !ty.is_state() && !anchor.reads_packed(index));
                let kernel =
                    Custom { op, kernel: *kernel.into_inner().ok_or_else(no_kernel)?, inputs: types, axis: step.rows };
                ensure!(is_plain, "op {op} of {name} has state or a packed weight, so it cannot bring a GPU kernel");
                let cubes = kernel.kernel.cubes();
                self.launch(kernel, step, operands, cubes)
            }
        };
        Ok(vec![launch])
    }

    /// The launch of a scan: the prefill kernel in a large batch if the device can run it, and otherwise the one for
    /// decode.
    fn scan(&mut self, step: &Step, shape: ops::ScanShape, state: Banking) -> Launch {
        let mut operands = self.operands(step);
        let is_prefill = self.bucket.tokens > Bucket::SMALL_BATCH;
        let mut launch = match PrefillScan::new(shape, state, self.settings.target).filter(|_| is_prefill) {
            Some(kernel) => {
                let cubes = kernel.cubes();
                self.launch(kernel, step, operands, cubes)
            }
            None => {
                let kernel = Scan { shape, state_banks: state, row_epilogue: self.take_epilogue(&mut operands) };
                let cubes = kernel.cubes();
                self.launch(kernel, step, operands, cubes)
            }
        };
        launch.grid.rows_per_cube = if is_prefill { SCAN_ROWS_PER_CUBE } else { 1 };
        launch
    }

    /// The launches of an embedding lookup: one for each part of the table that has a buffer of its own.
    fn embed(&mut self, step: &Step) -> Vec<Launch> {
        let table = self.graph[step.reads[1]].op.weight().and_then(|weight| self.store.table(weight));
        let stored = table.expect("every table is stored");
        let launch_part = |first: usize| {
            let tiles = first..stored.tiles.min(first + stored.part_tiles);
            let ids_per_row = self.graph[step.reads[0]].ty.width();
            let kernel = Embed { layout: stored.layout, tiles, ids: ids_per_row, axis: step.rows };
            let cubes = kernel.cubes();
            let mut operands = vec![Operand::Value(step.reads[0])];
            operands.extend(stored.places(first).map(Operand::Stored));
            operands.push(Operand::Value(step.writes[0]));
            let mut launch = self.launch(kernel, step, operands, cubes);
            launch.grid.z = ids_per_row as u32;
            launch
        };
        (0..stored.tiles).step_by(stored.part_tiles).map(launch_part).collect()
    }
}
