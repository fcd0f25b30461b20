//! Cuts an image into normalised patches, in the order in which a vision tower takes them.

use crate::resample::resize;
use crate::{Canvas, Error, Filter, Fit, Image, Result};

/// The axes of a patch, as its file stores the first matrix. A still image is both frames of a video.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PixelOrder {
    /// The axes are `[colour, y, x]`, since there are no frames or each has a matrix of its own.
    OneFrame,
    /// The axes are `[y, x, colour]`.
    OneFrameColourLast,
    /// The axes are `[colour, frame, y, x]`.
    ColourFirst,
    /// The axes are `[frame, y, x, colour]`.
    ColourLast,
}

/// The image preprocessing that a vision tower expects.
#[derive(Debug, Clone, Copy)]
pub struct Patching {
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side, in patches, of the *window* that is merged into one token.
    pub merge: usize,
    /// How an image fills whole windows.
    pub fit: Fit,
    /// How it is resampled to that size.
    pub filter: Filter,
    /// The `[minimum, maximum]` number of pixels that an image is scaled to.
    pub pixels: [usize; 2],
    /// The mean that is subtracted from each colour, on a scale from 0 to 1.
    pub mean: [f32; 3],
    /// The standard deviation by which each colour is then divided.
    pub deviation: [f32; 3],
    /// The order of the values within a patch.
    pub order: PixelOrder,
}

impl Patching {
    /// The number of patches that make one token.
    pub fn window(&self) -> usize {
        self.merge * self.merge
    }

    /// The number of floats in a patch.
    pub fn patch_floats(&self) -> usize {
        let frames = if matches!(self.order, PixelOrder::OneFrame | PixelOrder::OneFrameColourLast) { 1 } else { 2 };
        3 * frames * self.patch * self.patch
    }

    /// The most tokens that one image can become.
    pub fn max_tokens(&self) -> usize {
        (self.pixels[1] / (self.patch * self.patch * self.window())).max(1)
    }

    /// Returns this preprocessing, limited to this many tokens for each image. A [`Fit::Square`] cannot shrink.
    pub fn within(self, tokens: usize) -> Result<Self> {
        let own = self.max_tokens();
        if self.fit == Fit::Square && tokens < own {
            return Err(Error(format!("every image is {own} tokens to this model, and cannot be limited to {tokens}")));
        }
        let max_pixels = tokens.saturating_mul(self.patch * self.patch * self.window());
        Ok(Self { pixels: self.pixels.map(|pixels| pixels.min(max_pixels)), ..self })
    }

    /// The canvas that an image is resized to.
    pub fn canvas(&self, image: &Image) -> Canvas {
        self.fit.canvas([image.height(), image.width()], self.patch * self.merge, self.pixels)
    }

    /// The row and the column of each patch. Windows go row by row, and so do the patches in each.
    pub fn places(&self, canvas: Canvas) -> impl Iterator<Item = [usize; 2]> + use<> {
        let merge = self.merge;
        let columns = canvas.grid[1];
        let place = move |window: usize, nth: usize| {
            [window / columns * merge + nth / merge, window % columns * merge + nth % merge]
        };
        (0..canvas.tokens()).flat_map(move |window| (0..merge * merge).map(move |nth| place(window, nth)))
    }

    /// Decodes an image, and passes each patch to `take` with its place.
    pub fn cut(&self, image: &Image, mut take: impl FnMut([usize; 2], &[f32])) -> Result<()> {
        let canvas = self.canvas(image);
        let [height, width] = canvas.content;
        let side = self.patch;
        let levels = resize(image.pixels()?, self.filter, canvas.content);
        let mut floats = vec![0.0; self.patch_floats()];
        let area = side * side;
        let sources = (0..floats.len()).map(|at| match self.order {
            PixelOrder::OneFrame => (at / area, at % area),
            PixelOrder::ColourFirst => (at / area / 2, at % area),
            PixelOrder::ColourLast | PixelOrder::OneFrameColourLast => (at % 3, at / 3 % area),
        });
        let sources = Vec::from_iter(sources.map(|(colour, pixel)| (colour, pixel / side, pixel % side)));
        for place in self.places(canvas) {
            for (float, &(colour, y, x)) in floats.iter_mut().zip(&sources) {
                let y = place[0] * side + y;
                let x = place[1] * side + x;
                let level = if y < height && x < width { levels[(y * width + x) * 3 + colour] } else { 0 };
                *float = (f32::from(level) / 255.0 - self.mean[colour]) / self.deviation[colour];
            }
            take(place, &floats);
        }
        Ok(())
    }
}
