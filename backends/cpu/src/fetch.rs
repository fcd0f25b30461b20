//! Kernels that only fetch rows.

use tensorweld_formats::Blocks;
use tensorweld_graph::Weight;

use crate::kernel::{Kernel, Launch};

/// Decodes rows straight from the file, so only those that are used ever become resident.
pub(crate) struct Embed {
    pub weight: Weight,
    pub blocks: Blocks,
}

impl Kernel for Embed {
    fn describe(&self) -> String {
        format!("lookup in the mapped {} table", self.weight.format)
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let (ids, Weight { format, shape, .. }): (&[u32], _) = (bytemuck::cast_slice(launch.inputs[0]), &self.weight);
        let row_bytes = format.row_bytes(shape.last());
        launch.pool.for_chunks(launch.outputs[0], shape.last(), |row, output, _| {
            let start = ids[row] as usize * row_bytes;
            format.decode(&self.blocks.read(start..start + row_bytes), output);
        });
    }
}

pub(crate) struct LookUp {
    pub width: usize,
}

impl Kernel for LookUp {
    fn describe(&self) -> String {
        "lookup of indices".to_owned()
    }

    fn run(&self, Launch { inputs, outputs, .. }: Launch<'_, '_>) {
        tensorweld_ops::LookUp::fill(bytemuck::cast_slice(inputs[0]), inputs[1], self.width, outputs[0]);
    }
}

/// It also joins rows.
pub(crate) struct SelectRows {
    pub width: usize,
    /// The tokens of an output.
    pub run: usize,
}

impl Kernel for SelectRows {
    fn describe(&self) -> String {
        "copy".to_owned()
    }

    fn run(&self, launch: Launch<'_, '_>) {
        for segment in launch.batch.segments() {
            let (joined, end) = (self.run * self.width, segment.tokens.end * self.width);
            let kept = &mut launch.outputs[0][segment.outputs.start * joined..segment.outputs.end * joined];
            kept.copy_from_slice(&launch.inputs[0][end - kept.len()..end]);
        }
    }
}

pub(crate) struct Earlier {
    pub op: tensorweld_ops::Earlier,
    pub width: usize,
}

impl Kernel for Earlier {
    fn describe(&self) -> String {
        "copy".to_owned()
    }

    fn run(&self, Launch { batch, inputs, outputs, .. }: Launch<'_, '_>) {
        for segment in batch.segments() {
            let rows = segment.tokens.start * self.width..segment.tokens.end * self.width;
            self.op.fill(&inputs[0][rows.clone()], self.width, &mut outputs[0][rows]);
        }
    }
}
