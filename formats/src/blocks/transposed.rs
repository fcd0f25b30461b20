//! A matrix that a file holds the other way round.

use std::ops::Range;

use crate::{Blocks, Format};

#[derive(Debug)]
pub(crate) struct Transposed {
    pub source: Blocks,
    pub format: Format,
    /// Of the source.
    pub shape: [usize; 2],
}

impl Transposed {
    /// Scales run along the source's rows, so quantised weights become F32.
    pub fn floats(&self) -> Format {
        if self.format.is_float() { self.format } else { Format::F32 }
    }

    pub fn read(&self, weights: Range<usize>) -> Vec<u8> {
        let ([rows, columns], size) = (self.shape, self.floats().block_bytes());
        let mut floats = self.source.read(0..self.source.byte_len());
        if !self.format.is_float() {
            let mut decoded = vec![0.0; rows * columns];
            self.format.decode(&floats, &mut decoded);
            floats = decoded.into_iter().flat_map(f32::to_le_bytes).collect();
        }
        weights.flat_map(|at| &floats[(at % rows * columns + at / rows) * size..][..size]).copied().collect()
    }
}
