//! A vision tower's learnt position embeddings: a square grid, which is interpolated to the size of each image.

use tensorweld_formats::{Blocks, Format};
use tensorweld_graph::{Weight, Weights, ensure};

use crate::{Result, Source};

/// A square grid of learnt position embeddings. It stays in its file, and is read once for each image.
#[derive(Debug, Clone)]
pub struct PositionGrid {
    format: Format,
    table: Blocks,
    /// The number of embeddings on the grid's side.
    side: usize,
    hidden_size: usize,
}

impl PositionGrid {
    pub(super) fn new(source: &Source<'_>, hidden_size: usize) -> Result<Self> {
        let weight = source.find("v.position_embd.weight")?;
        let Weight { tensor: name, shape, format, .. } = &weight;
        let side = shape.axes()[0].isqrt();
        let is_table = shape.axes() == [side * side, hidden_size] && format.band_rows() == 1;
        ensure!(is_table, "tensor {name} is {shape}; expected a square number of rows of {hidden_size}");
        Ok(Self { format: *format, table: weight.blocks(source.checkpoint)?, side, hidden_size })
    }

    /// Interpolates the grid to an image of `[rows, columns]` patches, bilinearly and with the corners aligned.
    ///
    /// The result is a function that takes a patch's `[row, column]` and writes its position embedding.
    pub fn stretched(&self, patches: [usize; 2]) -> impl Fn([usize; 2], &mut [f32]) {
        let &Self { side, hidden_size, .. } = self;
        let mut table = vec![0.0; side * side * hidden_size];
        self.format.decode(&self.table.to_bytes(), &mut table);
        self.table.release();
        move |patch, embedding| {
            // The two grid lines around the patch along an axis, each with its weight.
            let neighbours = |axis: usize| {
                let position = (patch[axis] * (side - 1)) as f64 / (patches[axis] - 1).max(1) as f64;
                let lower = position as usize;
                [(lower, 1.0 - position.fract()), ((lower + 1).min(side - 1), position.fract())]
            };
            embedding.fill(0.0);
            for (row, row_weight) in neighbours(0) {
                for (column, column_weight) in neighbours(1) {
                    let corner = &table[(row * side + column) * hidden_size..][..hidden_size];
                    for (sum, x) in embedding.iter_mut().zip(corner) {
                        *sum += x * (row_weight * column_weight) as f32;
                    }
                }
            }
        }
    }
}
