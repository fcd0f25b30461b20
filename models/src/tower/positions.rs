//! A square table of learnt positions, which is stretched over each image.

use tensorweld_formats::{Blocks, Format};
use tensorweld_graph::{Weights, ensure};

use crate::{Result, Source};

/// It stays in its file. Each image reads all of it once.
#[derive(Debug, Clone)]
pub struct PositionGrid {
    format: Format,
    table: Blocks,
    side: usize,
    width: usize,
}

impl PositionGrid {
    pub(super) fn new(source: &Source<'_>, width: usize) -> Result<Self> {
        let weight = source.find("v.position_embd.weight")?;
        let (name, shape, format) = (&weight.tensor, weight.shape, weight.format);
        let side = shape.axes()[0].isqrt();
        let is_table = shape.axes() == [side * side, width] && format.band_rows() == 1;
        ensure!(is_table, "tensor {name} is {shape}; expected a square number of rows of {width}");
        Ok(Self { format, table: weight.blocks(source.checkpoint)?, side, width })
    }

    /// A function that writes the vector of the patch at a place among `patches`: bilinear, with the corners aligned.
    pub fn stretched(&self, patches: [usize; 2]) -> impl Fn([usize; 2], &mut [f32]) {
        let &Self { side, width, .. } = self;
        let mut table = vec![0.0; side * side * width];
        self.format.decode(&self.table.to_bytes(), &mut table);
        self.table.release();
        move |place, vector| {
            let [rows, columns] = [0, 1].map(|axis| {
                let at = (place[axis] * (side - 1)) as f64 / (patches[axis] - 1).max(1) as f64;
                [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(side - 1), at.fract())]
            });
            vector.fill(0.0);
            for ((row, down), (column, across)) in rows.into_iter().flat_map(|row| columns.map(|column| (row, column)))
            {
                let corner = &table[(row * side + column) * width..][..width];
                vector.iter_mut().zip(corner).for_each(|(sum, x)| *sum += x * (down * across) as f32);
            }
        }
    }
}
