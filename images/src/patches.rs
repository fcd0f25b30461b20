//! Cuts an image into normalised patches, in the order in which a tower reads them.

use crate::resample::resize;
use crate::{Canvas, Fit, Image, Result};

/// The axes of a patch, as its file stores the first matrix. A still image is both frames of a video.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PixelOrder {
    /// `[colour, y, x]`, where each frame has a matrix of its own.
    OneFrame,
    /// `[colour, frame, y, x]`
    ColourFirst,
    /// `[frame, y, x, colour]`
    ColourLast,
}

/// What a tower expects of its input.
#[derive(Debug, Clone, Copy)]
pub struct Patching {
    /// The pixels on a patch's side.
    pub patch: usize,
    /// The patches on the side of a *window*, which makes one token.
    pub merge: usize,
    /// How an image fills whole windows.
    pub fit: Fit,
    /// The least and the most pixels that it is scaled to.
    pub pixels: [usize; 2],
    /// Of each colour, from 0 to 1.
    pub mean: [f32; 3],
    /// Likewise.
    pub deviation: [f32; 3],
    /// Within a patch.
    pub order: PixelOrder,
}

impl Patching {
    /// The patches of a token.
    pub fn window(&self) -> usize {
        self.merge * self.merge
    }

    /// The floats of a patch.
    pub fn patch_floats(&self) -> usize {
        self.patch * self.patch * if self.order == PixelOrder::OneFrame { 3 } else { 6 }
    }

    /// The most tokens of an image.
    pub fn most_tokens(&self) -> usize {
        (self.pixels[1] / (self.patch * self.patch * self.window())).max(1)
    }

    /// The same, with no more than this many tokens in an image.
    pub fn within(self, tokens: usize) -> Self {
        let most = tokens.saturating_mul(self.patch * self.patch * self.window());
        Self { pixels: self.pixels.map(|pixels| pixels.min(most)), ..self }
    }

    /// How an image would be seen.
    pub fn canvas(&self, image: &Image) -> Canvas {
        self.fit.canvas([image.height(), image.width()], self.patch * self.merge, self.pixels)
    }

    /// The row and the column of each patch. Windows go row by row, and so do the patches in each.
    pub fn places(&self, canvas: Canvas) -> impl Iterator<Item = [usize; 2]> + use<> {
        let (merge, columns) = (self.merge, canvas.grid[1]);
        let place = move |window: usize, nth: usize| {
            [window / columns * merge + nth / merge, window % columns * merge + nth % merge]
        };
        (0..canvas.tokens()).flat_map(move |window| (0..merge * merge).map(move |nth| place(window, nth)))
    }

    /// Decodes an image, and passes each patch to `take` with its place.
    pub fn cut(&self, image: &Image, mut take: impl FnMut([usize; 2], &[f32])) -> Result<()> {
        let (canvas @ Canvas { content: [height, width], .. }, side) = (self.canvas(image), self.patch);
        let (levels, mut floats) = (resize(image.pixels()?, canvas.content), vec![0.0; self.patch_floats()]);
        let area = side * side;
        let axes = (0..floats.len()).map(|at| match self.order {
            PixelOrder::OneFrame => (at / area, at % area),
            PixelOrder::ColourFirst => (at / area / 2, at % area),
            PixelOrder::ColourLast => (at % 3, at / 3 % area),
        });
        let axes = Vec::from_iter(axes.map(|(colour, pixel)| (colour, pixel / side, pixel % side)));
        for place in self.places(canvas) {
            for (float, &(colour, y, x)) in floats.iter_mut().zip(&axes) {
                let (y, x) = (place[0] * side + y, place[1] * side + x);
                let level = if y < height && x < width { levels[(y * width + x) * 3 + colour] } else { 0 };
                *float = (f32::from(level) / 255.0 - self.mean[colour]) / self.deviation[colour];
            }
            take(place, &floats);
        }
        Ok(())
    }
}
