//! Antialiased resizing, with the roundings of the image processors that vision towers are trained behind.
//!
//! They round to bytes after each axis, and use weights in fixed point. The `image` crate does neither, which moves
//! logits.

use image::RgbImage;

const FRACTION_BITS: u32 = 22;

/// The kernel with which an image is resampled.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Filter {
    /// A triangle.
    Bilinear,
    /// Keys' kernel with a = −0.5.
    Bicubic,
}

impl Filter {
    /// The distance from which its weight is zero.
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        match (self, distance.abs()) {
            (Self::Bilinear, x @ ..1.0) => 1.0 - x,
            (Self::Bicubic, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x @ ..2.0) => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            _ => 0.0,
        }
    }
}

/// Resizes the middle axis of `[outer, from, inner]`.
fn resize_axis(bytes: Vec<u8>, filter: Filter, from: usize, to: usize, inner: usize) -> Vec<u8> {
    if from == to {
        return bytes;
    }
    let scale = from as f64 / to as f64;
    let taps = |at: usize| {
        let centre = (at as f64 + 0.5) * scale;
        let spread = scale.max(1.0);
        let reach = filter.radius() * spread;
        let sources = (centre - reach + 0.5) as usize..from.min((centre + reach + 0.5) as usize);
        let weights = sources.clone().map(|source| filter.weight((source as f64 - centre + 0.5) * spread.recip()));
        let total: f64 = weights.clone().sum();
        let fixed = weights.map(|weight| (weight / total * f64::from(1 << FRACTION_BITS)).round() as i32);
        (sources.start, Vec::from_iter(fixed))
    };
    let taps = Vec::from_iter((0..to).map(taps));
    let mut sums = vec![0; inner];
    let mut resized = Vec::with_capacity(bytes.len() / from * to);
    for line in bytes.chunks(from * inner) {
        for (first, weights) in &taps {
            sums.fill(1 << (FRACTION_BITS - 1));
            for (source, weight) in line[first * inner..].chunks(inner).zip(weights) {
                for (sum, &level) in sums.iter_mut().zip(source) {
                    *sum += i32::from(level) * weight;
                }
            }
            resized.extend(sums.iter().map(|sum| (sum >> FRACTION_BITS).clamp(0, 255) as u8));
        }
    }
    resized
}

/// Resizes an image, and returns its bytes as `[height, width, 3]`.
pub(crate) fn resize(image: RgbImage, filter: Filter, [height, width]: [usize; 2]) -> Vec<u8> {
    let [rows, columns] = [image.height(), image.width()].map(|side| side as usize);
    // Pillow 13 begins with the height if that shrinks much more than the width, and the order shows in the rounding.
    if rows.saturating_sub(height) > 2 * columns.saturating_sub(width) {
        let shorter = resize_axis(image.into_raw(), filter, rows, height, 3 * columns);
        resize_axis(shorter, filter, columns, width, 3)
    } else {
        let narrower = resize_axis(image.into_raw(), filter, columns, width, 3);
        resize_axis(narrower, filter, rows, height, 3 * width)
    }
}
