//! The size to which an image is resized for a vision tower. Sizes are `[height, width]`.

/// How an image is made to fill whole tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fit {
    /// Each side goes to the nearest whole token, as in Qwen's `smart_resize`.
    Stretch,
    /// The proportions stay, and black fills the last tokens, as in GLM's processor.
    Pad,
    /// The image is stretched to the largest square, whatever its size, as in Gemma 3's processor.
    Square,
    /// The image is scaled up or down to the most pixels, and each side is then rounded down to whole tokens, as in
    /// Gemma 4's processor.
    Fill,
}

/// The grid of tokens that an image fills, and its place in that grid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Canvas {
    /// The canvas's `[height, width]` in tokens.
    pub grid: [usize; 2],
    /// The `[height, width]` in pixels that the image is scaled to. It starts at the canvas's top left.
    pub content: [usize; 2],
}

impl Canvas {
    /// The number of tokens in the canvas.
    pub fn tokens(&self) -> usize {
        self.grid[0] * self.grid[1]
    }
}

impl Fit {
    /// The canvas for an image of this `size`, with tokens of `side × side` pixels, and from `min_pixels` to
    /// `max_pixels` in all.
    pub fn canvas(self, size: [usize; 2], side: usize, [min_pixels, max_pixels]: [usize; 2]) -> Canvas {
        let sides = size.map(|side| side as f64);
        let unit = side as f64;
        let area = sides[0] * sides[1];
        let pixels = |grid: [usize; 2]| grid[0] * grid[1] * side * side;
        let upscale = (min_pixels as f64 / area).sqrt();
        let downscale = (area / max_pixels as f64).sqrt();
        let mut grid = match self {
            Self::Stretch => match sides.map(|length| (length / unit).round_ties_even() as usize) {
                nearest if pixels(nearest) > max_pixels => {
                    sides.map(|length| ((length / downscale / unit) as usize).max(1))
                }
                nearest if pixels(nearest) < min_pixels => {
                    sides.map(|length| (length * upscale / unit).ceil() as usize)
                }
                nearest => nearest,
            },
            Self::Pad => {
                let covering = |size: [usize; 2]| size.map(|length| length.max(1).div_ceil(side));
                let grown = sides.map(|length| (length * upscale).ceil() as usize);
                let whole = covering(if pixels(covering(size)) < min_pixels { grown } else { size });
                let shrunk = (1..=size[0]).rev().map(|height| covering([height, size[1] * height / size[0]]));
                [whole].into_iter().chain(shrunk).find(|&grid| pixels(grid) <= max_pixels).unwrap_or([1, 1])
            }
            Self::Square => [max_pixels.isqrt() / side; 2],
            Self::Fill => {
                let scale = (max_pixels as f64 / area).sqrt();
                match sides.map(|length| (scale * length / unit) as usize) {
                    [0, _] => [1, size[1] / size[0]],
                    [_, 0] => [size[0] / size[1], 1],
                    whole => whole,
                }
            }
        }
        .map(|tokens| tokens.max(1));
        // The publishers' rules may overshoot a limit of a few tokens.
        while pixels(grid) > max_pixels.max(side * side) {
            grid[usize::from(grid[1] > grid[0])] -= 1;
        }
        let full = grid.map(|tokens| tokens * side);
        if self != Self::Pad {
            return Canvas { grid, content: full };
        }
        let scale = (full[0] as f64 / sides[0]).min(full[1] as f64 / sides[1]);
        let scale = if area >= min_pixels as f64 { scale.min(1.0) } else { scale };
        Canvas { grid, content: [0, 1].map(|axis| ((sides[axis] * scale) as usize).clamp(1, full[axis])) }
    }
}
