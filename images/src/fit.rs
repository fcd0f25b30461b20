//! The size at which a tower sees an image. Sizes are `[height, width]`.

/// How an image is made to fill whole tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    /// Qwen's: each side goes to the nearest whole token.
    Stretch,
    /// GLM's: the proportions stay, and black fills the last tokens.
    Pad,
}

/// An image among its tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Canvas {
    /// In tokens.
    pub grid: [usize; 2],
    /// The pixels that the image is scaled to, from the top left.
    pub content: [usize; 2],
}

impl Canvas {
    /// Their number.
    pub fn tokens(&self) -> usize {
        self.grid[0] * self.grid[1]
    }
}

impl Fit {
    /// For tokens of `side` pixels a side, and a canvas of `least` to `most` pixels.
    pub fn canvas(self, size: [usize; 2], side: usize, [least, most]: [usize; 2]) -> Canvas {
        let (sides, unit) = (size.map(|side| side as f64), side as f64);
        let (area, pixels) = (sides[0] * sides[1], |grid: [usize; 2]| grid[0] * grid[1] * side * side);
        let (growth, shrinkage) = ((least as f64 / area).sqrt(), (area / most as f64).sqrt());
        let mut grid = match self {
            Self::Stretch => match sides.map(|it| (it / unit).round_ties_even() as usize) {
                nearest if pixels(nearest) > most => sides.map(|it| ((it / shrinkage / unit) as usize).max(1)),
                nearest if pixels(nearest) < least => sides.map(|it| (it * growth / unit).ceil() as usize),
                nearest => nearest,
            },
            Self::Pad => {
                let covering = |size: [usize; 2]| size.map(|it| it.max(1).div_ceil(side));
                let grown = sides.map(|it| (it * growth).ceil() as usize);
                let whole = covering(if pixels(covering(size)) < least { grown } else { size });
                let shrunk = (1..=size[0]).rev().map(|height| covering([height, size[1] * height / size[0]]));
                [whole].into_iter().chain(shrunk).find(|&grid| pixels(grid) <= most).unwrap_or([1, 1])
            }
        }
        .map(|tokens| tokens.max(1));
        // The publishers' rules may overshoot a limit of a few tokens.
        while pixels(grid) > most.max(side * side) {
            grid[usize::from(grid[1] > grid[0])] -= 1;
        }
        let full = grid.map(|tokens| tokens * side);
        if self == Self::Stretch {
            return Canvas { grid, content: full };
        }
        let scale = (full[0] as f64 / sides[0]).min(full[1] as f64 / sides[1]);
        let scale = if area >= least as f64 { scale.min(1.0) } else { scale };
        Canvas { grid, content: [0, 1].map(|axis| ((sides[axis] * scale) as usize).clamp(1, full[axis])) }
    }
}
