//! Rotary position embedding.

use tensorweld_graph::{Input, Reduction, Scope, Value};

use crate::delayed;

/// Which elements of a head turn together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairing {
    /// `i` and `i + pairs`.
    Halves,
    /// `2i` and `2i + 1`.
    Adjacent,
}

/// Each token's rotation, computed once per step and applied to any number of heads.
#[derive(Clone, Copy)]
pub struct Rope<'g> {
    cos: Value<'g>,
    /// Negated for the first element of each pair.
    signed_sin: Value<'g>,
    pairing: Pairing,
    /// Of each pair.
    coordinates: Value<'g>,
    frequencies: Value<'g>,
    /// What it is [stretched](Self::stretched) by.
    magnitude: f32,
}

impl<'g> Rope<'g> {
    /// The usual radians per position of each pair, when `dims` elements turn: `base^(−2i / dims)`.
    pub fn frequencies(dims: usize, base: f32) -> Vec<f32> {
        (0..dims / 2).map(|pair| base.powf((2 * pair) as f32 / dims as f32).recip()).collect()
    }

    /// Turns pair `i` by `frequencies[i]` times the coordinate `axis(i)`: 0 for time, 1 for row and 2 for column.
    pub fn new(s: Scope<'g>, frequencies: Value<'g>, axis: impl Fn(usize) -> usize, pairing: Pairing) -> Self {
        let (s, pairs) = (s.child("rope"), frequencies.shape().width());
        let one_hot: Vec<f32> = (0..3 * pairs).map(|at| f32::from(axis(at % pairs) == at / pairs)).collect();
        let coordinates = s.input(Input::Coordinates).reshape(&[3, 1]) * s.constant(&one_hot).reshape(&[3, pairs]);
        Self::at(coordinates.reduce(Reduction::Sum, 0).flatten(), frequencies, pairing)
    }

    fn at(coordinates: Value<'g>, frequencies: Value<'g>, pairing: Pairing) -> Self {
        let (angle, pairs) = (coordinates * frequencies, frequencies.shape().width());
        let spread = |first: Value<'g>, second: Value<'g>| match pairing {
            Pairing::Halves => first.concat(second),
            Pairing::Adjacent => first.reshape(&[pairs, 1]).concat(second.reshape(&[pairs, 1])).flatten(),
        };
        let (cos, sin) = (angle.cos(), angle.sin());
        Self { cos: spread(cos, cos), signed_sin: spread(-sin, sin), pairing, coordinates, frequencies, magnitude: 1.0 }
    }

    /// The rotation of the first token of a block that ends with this one.
    pub fn at_start_of(self, block: usize) -> Self {
        Self::at(self.coordinates - (block - 1) as f32, self.frequencies, self.pairing).stretched(self.magnitude)
    }

    /// The same where coordinates need not count up, as in images. It keeps the last ones in state of this scope.
    pub fn remembered_at_start_of(self, s: Scope<'g>, block: usize) -> Self {
        let coordinates = if block > 1 { delayed(s, self.coordinates, block - 1) } else { self.coordinates };
        Self::at(coordinates, self.frequencies, self.pairing).stretched(self.magnitude)
    }

    /// How many elements it turns.
    pub fn width(&self) -> usize {
        self.cos.shape().width()
    }

    /// The rotation that undoes this one.
    pub fn reversed(self) -> Self {
        Self { signed_sin: -self.signed_sin, ..self }
    }

    /// As [`apply`](Self::apply), but it turns the trailing elements.
    pub fn apply_to_tail(&self, x: Value<'g>) -> Value<'g> {
        match x.shape().last().saturating_sub(self.width()) {
            0 => self.apply(x),
            still => x.slice(0..still).concat(self.apply(x.slice(still..x.shape().last()))),
        }
    }

    /// The same rotation, which also stretches what it turns by `magnitude`.
    pub fn stretched(self, magnitude: f32) -> Self {
        if magnitude == 1.0 {
            return self;
        }
        let (cos, signed_sin) = (self.cos * magnitude, self.signed_sin * magnitude);
        Self { cos, signed_sin, magnitude: self.magnitude * magnitude, ..self }
    }

    /// Turns the leading elements of each head of `[heads, width]`: `(a, b) → (a cos − b sin, b cos + a sin)`.
    pub fn apply(&self, x: Value<'g>) -> Value<'g> {
        let (dims, width) = (self.width(), x.shape().last());
        let turning = x.slice(0..dims);
        let partner = match self.pairing {
            Pairing::Halves => turning.slice(dims / 2..dims).concat(turning.slice(0..dims / 2)),
            Pairing::Adjacent => turning.pair_swap(),
        };
        let turned = turning * self.cos + partner * self.signed_sin;
        if dims < width { turned.concat(x.slice(dims..width)) } else { turned }
    }
}
