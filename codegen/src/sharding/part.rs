//! A part of a value's row.

use std::ops::Range;

use tensorweld_graph::{Result, Shape};

/// Some entries of one axis of a row, with all of its other axes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Part {
    Whole,
    /// The runs ascend, none is empty, and no two touch. They do not cover the axis.
    Runs {
        axis: usize,
        runs: Vec<Range<usize>>,
    },
}

impl Part {
    /// The entries of an axis of `shape` that any of `runs` has, which must be at least one.
    pub fn new(shape: Shape, axis: usize, runs: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut sorted = Vec::from_iter(runs.into_iter().filter(|run| !run.is_empty()));
        sorted.sort_by_key(|run| run.start);
        let mut runs = Vec::<Range<usize>>::new();
        for run in sorted {
            match runs.last_mut().filter(|last| run.start <= last.end) {
                Some(last) => last.end = last.end.max(run.end),
                None => runs.push(run),
            }
        }
        if runs[0].len() == shape.axes()[axis] { Self::Whole } else { Self::Runs { axis, runs } }
    }

    /// The axis that it cuts, if it cuts one.
    pub fn axis(&self) -> Option<usize> {
        if let Self::Runs { axis, .. } = self { Some(*axis) } else { None }
    }

    /// The entries that it has of an axis of `shape`.
    pub fn runs(&self, shape: Shape, along: usize) -> Vec<Range<usize>> {
        match self {
            Self::Runs { axis, runs } if *axis == along => runs.clone(),
            _ => Vec::from_iter(std::iter::once(0..shape.axes()[along])),
        }
    }

    /// Its own shape, in a row of `whole`.
    pub fn shape(&self, whole: Shape) -> Result<Shape> {
        match self {
            Self::Whole => Ok(whole),
            Self::Runs { axis, runs } => whole.with_axis(*axis, runs.iter().map(Range::len).sum()),
        }
    }

    /// The smallest part that holds both.
    pub fn union(&self, other: &Self, shape: Shape) -> Self {
        match (self, other) {
            (Self::Runs { axis, runs }, Self::Runs { axis: other_axis, runs: other_runs }) if axis == other_axis => {
                Self::new(shape, *axis, runs.iter().chain(other_runs).cloned())
            }
            _ => Self::Whole,
        }
    }

    /// The smallest part that holds this one and, if it cuts `along`, has whole blocks of that axis.
    pub fn in_blocks(&self, shape: Shape, along: usize, block: usize) -> Self {
        if self.axis() != Some(along) {
            return self.clone();
        }
        let length = shape.axes()[along];
        let widen = |run: Range<usize>| run.start / block * block..run.end.next_multiple_of(block).min(length);
        Self::new(shape, along, self.runs(shape, along).into_iter().map(widen))
    }

    /// The same entries on another axis.
    pub fn moved_to(&self, axis: usize) -> Self {
        match self {
            Self::Whole => Self::Whole,
            Self::Runs { runs, .. } => Self::Runs { axis, runs: runs.clone() },
        }
    }
}

/// The axis of `to` that begins where `axis` of `from` does, in a row that has both shapes.
pub(super) fn matching_axis(from: Shape, axis: usize, to: Shape) -> Option<usize> {
    let [before, ..] = from.around(axis);
    (0..to.rank())
        .find(|&candidate| matches!(to.around(candidate), [outer, length, _] if outer == before && length > 1))
}
