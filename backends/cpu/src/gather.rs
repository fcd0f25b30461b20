//! Kernels that only gather or copy rows.

use tensorweld_formats::Blocks;
use tensorweld_graph::Weight;

use crate::kernel::{Kernel, Launch};

/// The embedding lookup. It dequantises rows straight from the file, so only those that are used ever become resident.
pub(crate) struct Embed {
    pub weight: Weight,
    pub blocks: Blocks,
}

impl Kernel for Embed {
    fn describe(&self) -> String {
        format!("embedding lookup in the mapped {} table", self.weight.format)
    }

    fn run(&self, launch: Launch<'_, '_>) {
        let ids: &[u32] = bytemuck::cast_slice(launch.inputs[0]);
        let Weight { format, shape, .. } = &self.weight;
        let row_bytes = format.row_bytes(shape.last());
        launch.pool.for_chunks(launch.outputs[0], shape.last(), |row, output, _| {
            let start = ids[row] as usize * row_bytes;
            format.decode(&self.blocks.read(start..start + row_bytes), output);
        });
    }
}

/// Looks up a row of `width` indices for each token.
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

/// Keeps the rows of each segment's last tokens, for which outputs were requested.
pub(crate) struct SelectRows {
    pub width: usize,
    /// The number of consecutive tokens whose rows are joined into one output row.
    pub tokens_per_output: usize,
}

impl Kernel for SelectRows {
    fn describe(&self) -> String {
        "copy".to_owned()
    }

    fn run(&self, launch: Launch<'_, '_>) {
        for segment in launch.batch.segments() {
            let joined = self.tokens_per_output * self.width;
            let end = segment.tokens.end * self.width;
            let kept = &mut launch.outputs[0][segment.outputs.start * joined..segment.outputs.end * joined];
            kept.copy_from_slice(&launch.inputs[0][end - kept.len()..end]);
        }
    }
}

/// Gives each token the row of an earlier token in its segment.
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
