//! How a matrix of a GGUF file is made from one of transformers.

use tensorweld_formats::LowRank;

/// Says that llama.cpp's converter reorders the rows or the columns of a matrix, or takes some of its rows. An adapter
/// from one kind of file needs the same change to fit a model from the other.
///
/// Matrices have their GGUF names, without `blk.N.` and `.weight`.
#[derive(Debug, Clone)]
pub struct Reordering {
    pub(crate) name: &'static str,
    /// The matrix in transformers. It is `name` unless the converter splits it.
    pub(crate) original: &'static str,
    /// The number of rows that the original has, or of columns if those are reordered.
    original_len: usize,
    /// For each row or column, its index in the original.
    order: Vec<usize>,
    is_of_columns: bool,
}

impl Reordering {
    /// Row `i` of `name` is its row `order[i]` in transformers.
    pub fn of_rows(name: &'static str, order: impl IntoIterator<Item = usize>) -> Self {
        let order = Vec::from_iter(order);
        Self { name, original: name, original_len: order.len(), order, is_of_columns: false }
    }

    /// Column `i` of `name` is its column `order[i]` in transformers.
    pub fn of_columns(name: &'static str, order: impl IntoIterator<Item = usize>) -> Self {
        Self { is_of_columns: true, ..Self::of_rows(name, order) }
    }

    /// The indices are those of another matrix, which has this many rows.
    pub fn taken_from(self, original: &'static str, rows: usize) -> Self {
        Self { original, original_len: rows, ..self }
    }

    /// Turns an update of the original into one of the converted matrix, unless it has the wrong size.
    pub(crate) fn apply(&self, update: LowRank) -> Option<LowRank> {
        self.along_axis(update, self.original_len, |update| update.gather_rows(self.order.iter().copied()))
    }

    /// The reverse of [`apply`](Self::apply).
    pub(crate) fn undo(&self, update: LowRank) -> Option<LowRank> {
        let places = self.order.iter().copied();
        self.along_axis(update, self.order.len(), |update| update.scatter_rows(places, self.original_len))
    }

    /// Applies a change of rows to the axis that is reordered, if that has the length `len`.
    fn along_axis(&self, update: LowRank, len: usize, change: impl FnOnce(LowRank) -> LowRank) -> Option<LowRank> {
        let turn = |update: LowRank| if self.is_of_columns { update.transposed() } else { update };
        Some(turn(update)).filter(|update| update.outputs == len).map(change).map(turn)
    }
}
