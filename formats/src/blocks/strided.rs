//! Picks the same ranges of bytes from each period of a tensor.

use std::ops::Range;

#[derive(Debug)]
pub(crate) struct Strided {
    /// The bytes of the source from one period to the next.
    pub period: usize,
    /// The ranges that are picked, within a period and in ascending order.
    pub runs: Vec<Range<usize>>,
}

impl Strided {
    fn picked_per_period(&self) -> usize {
        self.runs.iter().map(Range::len).sum()
    }

    /// The number of bytes that are picked from a source of this length.
    pub fn byte_len(&self, source_len: usize) -> usize {
        source_len / self.period * self.picked_per_period()
    }

    /// The ranges of the source that hold a range of the picked bytes.
    pub fn source_ranges(&self, picked: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let per_period = self.picked_per_period();
        let periods = picked.start / per_period..picked.end.div_ceil(per_period);
        let mut offset = periods.start * per_period;
        let runs =
            periods.flat_map(move |nth| self.runs.iter().map(move |run| (nth * self.period + run.start, run.len())));
        runs.filter_map(move |(source_start, length)| {
            let start = picked.start.saturating_sub(offset);
            let end = picked.end.saturating_sub(offset).min(length);
            offset += length;
            (start < end).then_some(source_start + start..source_start + end)
        })
    }
}
