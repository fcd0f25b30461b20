//! The launches of every anchor but the product, attention, and those that become row programs.

use tensorweld_codegen::{Bucket, Step};
use tensorweld_graph::{Error, GpuKernel, NodeId, Op, Result, ensure};
use tensorweld_ops as ops;

use super::{Launch, Lowering, Operand};
use crate::custom::Custom;
use crate::kernels::banks::Banking;
use crate::kernels::blocks::Blocks;
use crate::kernels::fetch::{Choice, CopyRows, Embed, LookUp};
use crate::kernels::routing::TopK;
use crate::kernels::scan::{Scan, StagedScan};

/// A step of many rows has a cube of the scan for each this many, and its segments share those out.
const SCAN_ROWS: u32 = 32;

fn row_choice(op: &Op) -> Option<Choice> {
    let run = op.anchor().map(|ops::SelectRows| 1).or(op.anchor().map(|&ops::JoinRows { run }| run));
    run.map(Choice::Requested).or(op.anchor().map(|&ops::Earlier { lag }| Choice::Earlier(lag)))
}

impl Lowering<'_> {
    pub(super) fn anchor(&mut self, step: &Step, id: NodeId) -> Result<Vec<Launch>> {
        let (op, types, operands) = (&self.graph[id].op, self.graph.input_types(id), self.operands(step));
        let axes = |operand: usize| types[operand].shape.padded();
        let launch = if op.anchor::<ops::Embed>().is_some() {
            return Ok(self.embed(step));
        } else if op.anchor::<ops::LookUp>().is_some() {
            let [_, ids, width] = axes(1);
            self.launch(LookUp { ids, width, axis: step.rows }, step, operands, 1)
        } else if op.anchor::<ops::Attend>().is_some() {
            return self.attend(step, id);
        } else if let Some(&ops::ChooseKeys { k, .. }) = op.anchor() {
            return self.choose_keys(step, id, k);
        } else if let Some(&ops::TopK { k }) = op.anchor() {
            self.launch(TopK { width: types[0].width(), k, axis: step.rows }, step, operands, 1)
        } else if let Some(choice) = row_choice(op) {
            let kernel = CopyRows { width: types[0].width(), choice };
            self.launch(kernel, step, operands, kernel.cubes())
        } else if op.anchor::<ops::Append>().is_some() {
            self.append(step, id)
        } else if op.anchor::<ops::Pool>().is_some() {
            let [block, parts, width] = axes(2);
            let kernel = Blocks { block, parts, width, recent: self.banking(id) };
            self.launch(kernel, step, operands, kernel.cubes())
        } else if let Some(scan) = op.anchor::<ops::Scan>() {
            self.scan(step, scan.shape(&types), self.banking(id))
        } else {
            let kernel = self.custom(step, id)?;
            let cubes = kernel.kernel.cubes();
            self.launch(kernel, step, operands, cubes)
        };
        Ok(vec![launch])
    }

    fn scan(&mut self, step: &Step, shape: ops::ScanShape, memory: Banking) -> Launch {
        let mut operands = self.operands(step);
        let is_long = self.bounds.tokens > Bucket::SMALL_BATCH;
        let mut launch = match StagedScan::new(shape, memory, self.settings.target).filter(|_| is_long) {
            Some(kernel) => {
                let cubes = kernel.cubes();
                self.launch(kernel, step, operands, cubes)
            }
            None => {
                let kernel = Scan { shape, memory, tail: self.take_tail(&mut operands) };
                let cubes = kernel.cubes();
                self.launch(kernel, step, operands, cubes)
            }
        };
        launch.grid.rows_per_cube = if is_long { SCAN_ROWS } else { 1 };
        launch
    }

    fn custom(&self, step: &Step, id: NodeId) -> Result<Custom> {
        let (Op::Anchor(anchor), inputs) = (&self.graph[id].op, self.graph.input_types(id)) else {
            unreachable!("it is an anchor's step")
        };
        let (op, name) = (anchor.name(), &step.name);
        let kernel = anchor.gpu_kernel(&inputs).and_then(GpuKernel::into_inner);
        let kernel = *kernel.ok_or_else(|| Error(format!("op {op} of {name} has no GPU kernel; use --device cpu")))?;
        let is_plain = inputs.iter().enumerate().all(|(at, ty)| !ty.is_state() && !anchor.reads_packed(at));
        ensure!(is_plain, "op {op} of {name} has state or a packed weight, so it cannot bring a GPU kernel");
        Ok(Custom { op, kernel, inputs, axis: step.rows })
    }

    pub(super) fn banking(&self, anchor: NodeId) -> Banking {
        self.state.0[&self.graph.state_of(anchor).expect("its type rule demands state")].banking
    }

    /// A launch for each part of the table.
    fn embed(&mut self, step: &Step) -> Vec<Launch> {
        let table = self.graph[step.reads[1]].op.weight().and_then(|weight| self.store.table(weight));
        let stored = table.expect("every table is stored");
        let part = |first: usize| {
            let tiles = first..stored.tiles.min(first + stored.part_tiles);
            let count = self.graph[step.reads[0]].ty.width();
            let kernel = Embed { layout: stored.layout, tiles, ids: count, axis: step.rows };
            let ([ids, result], cubes) = ([step.reads[0], step.writes[0]].map(Operand::Value), kernel.cubes());
            let operands = [ids].into_iter().chain(stored.places(first).map(Operand::Stored)).chain([result]).collect();
            let mut launch = self.launch(kernel, step, operands, cubes);
            launch.grid.fixed[1] = count as u32;
            launch
        };
        (0..stored.tiles).step_by(stored.part_tiles).map(part).collect()
    }
}
