//! A vision tower's learnt position embeddings, which the host computes for each image.

use tensorweld_formats::{Blocks, Format};
use tensorweld_graph::{Weight, Weights, bail, ensure};

use super::config::Config;
use crate::{Result, Source};

/// How a table gives the position embedding of a patch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PositionKind {
    /// The table is a square grid, which is interpolated to the size of each image.
    Grid,
    /// The table has an embedding for each column, and one for each row. A patch has the sum of its two.
    Axes,
}

/// Where the embeddings lie in a table.
#[derive(Debug, Clone, Copy)]
enum Layout {
    /// The table is `[side · side, hidden_size]`.
    Grid { side: usize },
    /// The table is `[2, length, hidden_size]`, with the columns first.
    AxisMajor { length: usize },
    /// The table is `[length, 2, hidden_size]`, with the columns first.
    PositionMajor,
}

/// A table of learnt position embeddings. It stays in its file, and is read once for each image.
#[derive(Debug, Clone)]
pub struct PositionTable {
    format: Format,
    table: Blocks,
    layout: Layout,
    hidden_size: usize,
}

/// Takes a patch's `[row, column]`, and writes its position embedding.
type WritePosition = Box<dyn Fn([usize; 2], &mut [f32])>;

impl PositionTable {
    pub(super) fn new(source: &Source<'_>, kind: PositionKind, config: &Config) -> Result<Self> {
        let weight = source.find("v.position_embd.weight")?;
        let Weight { tensor: name, shape, format, .. } = &weight;
        let hidden_size = config.hidden_size;
        let has_rows = shape.last() == hidden_size && format.band_rows() == 1;
        let layout = if kind == PositionKind::Grid {
            let side = shape.axes()[0].isqrt();
            let is_grid = has_rows && shape.axes() == [side * side, hidden_size];
            ensure!(is_grid, "tensor {name} is {shape}; expected a square number of rows of {hidden_size}");
            Layout::Grid { side }
        } else {
            // An image may be one token high.
            let needed = config.patching.max_tokens() * config.patching.merge;
            match *shape.axes() {
                [2, length, _] if has_rows && length >= needed => Layout::AxisMajor { length },
                [length, 2, _] if has_rows && length >= needed => Layout::PositionMajor,
                _ => bail!("tensor {name} is {shape}; expected two tables with {needed} or more rows of {hidden_size}"),
            }
        };
        Ok(Self { format: *format, table: weight.blocks(source.checkpoint)?, layout, hidden_size })
    }

    /// The position embeddings of an image of `[rows, columns]` patches, as a function that takes a patch's `[row,
    /// column]` and writes its embedding.
    pub fn for_image(&self, patches: [usize; 2]) -> WritePosition {
        let write = match self.layout {
            Layout::Grid { side } => self.stretched(side, patches),
            Layout::AxisMajor { length } => self.summed(patches, |table, position| table * length + position),
            Layout::PositionMajor => self.summed(patches, |table, position| 2 * position + table),
        };
        self.table.release();
        write
    }

    /// Decodes the rows of the table that have these indices.
    fn decode(&self, indices: impl ExactSizeIterator<Item = usize>) -> Vec<f32> {
        let row_bytes = self.format.row_bytes(self.hidden_size);
        let mut rows = vec![0.0; indices.len() * self.hidden_size];
        for (index, row) in indices.zip(rows.chunks_mut(self.hidden_size)) {
            self.format.decode(&self.table.read(index * row_bytes..(index + 1) * row_bytes), row);
        }
        rows
    }

    /// Adds a column's embedding and a row's. `index` finds a position in the first or in the second table.
    fn summed(&self, [rows, columns]: [usize; 2], index: impl Fn(usize, usize) -> usize) -> WritePosition {
        let hidden_size = self.hidden_size;
        let of_columns = self.decode((0..columns).map(|column| index(0, column)));
        let of_rows = self.decode((0..rows).map(|row| index(1, row)));
        Box::new(move |[row, column], embedding| {
            let terms = of_columns[column * hidden_size..].iter().zip(&of_rows[row * hidden_size..]);
            for (sum, (of_column, of_row)) in embedding.iter_mut().zip(terms) {
                *sum = of_column + of_row;
            }
        })
    }

    /// Interpolates a grid to the image, bilinearly and with the corners aligned.
    fn stretched(&self, side: usize, patches: [usize; 2]) -> WritePosition {
        let hidden_size = self.hidden_size;
        let table = self.decode(0..side * side);
        Box::new(move |patch, embedding| {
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
        })
    }
}
