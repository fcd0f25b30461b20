//! Rotary position embedding (RoPE), including partial and multimodal RoPE (M-RoPE).

use tensorweld_graph::{Input, Scope, Value};

use crate::delayed;

/// Which two elements of a head RoPE rotates together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pairing {
    /// Elements `i` and `i + rotary_dim / 2`, as in GPT-NeoX and transformers' `rotate_half`.
    Halves,
    /// Elements `2i` and `2i + 1`, which is also called interleaved or GPT-J style.
    Adjacent,
}

/// `[1]`: each token's position in its sequence or, under M-RoPE, its time.
pub fn position(s: Scope<'_>) -> Value<'_> {
    s.input(Input::Coordinates).slice(0..1)
}

/// Each token's RoPE rotation. It is computed once in a forward pass, and applied to any number of heads and layers.
#[derive(Clone, Copy)]
pub struct Rope<'g> {
    /// `[rotary_dim]`: the cosine of each element's angle.
    cos: Value<'g>,
    /// `[rotary_dim]`: the sine of each element's angle, negated for the first element of each pair.
    signed_sin: Value<'g>,
    pairing: Pairing,
    /// `[rotary_dim / 2]`: the position that each pair follows.
    coordinates: Value<'g>,
    /// `[rotary_dim / 2]`: each pair's radians per position.
    frequencies: Value<'g>,
    /// The factor that `cos` and `signed_sin` include. See [`stretched`](Self::stretched).
    magnitude: f32,
}

impl<'g> Rope<'g> {
    /// The unscaled frequency of each pair in radians per position, when `dims` elements are rotated: `base^(−2i /
    /// dims)`. transformers calls these `inv_freq`.
    pub fn frequencies(dims: usize, base: f32) -> Vec<f32> {
        (0..dims / 2).map(|pair| base.powf((2 * pair) as f32 / dims as f32).recip()).collect()
    }

    /// The rotation of pair `i` by `frequencies[i]` times the coordinate `axis(i)`, which is 0 for time, 1 for the row
    /// and 2 for the column. A model without M-RoPE passes `|_| 0`.
    pub fn new(s: Scope<'g>, frequencies: Value<'g>, axis: impl Fn(usize) -> usize, pairing: Pairing) -> Self {
        let s = s.child("rope");
        let pairs = frequencies.shape().width();
        let one_hot: Vec<f32> = (0..3 * pairs).map(|index| f32::from(axis(index % pairs) == index / pairs)).collect();
        let coordinates = s.input(Input::Coordinates).reshape(&[3, 1]) * s.constant(&one_hot).reshape(&[3, pairs]);
        Self::at(coordinates.sum_axis(0).flatten(), frequencies, pairing)
    }

    fn at(coordinates: Value<'g>, frequencies: Value<'g>, pairing: Pairing) -> Self {
        let pairs = frequencies.shape().width();
        let angle = coordinates * frequencies;
        let cos = angle.cos();
        let sin = angle.sin();
        let per_element = |first: Value<'g>, second: Value<'g>| match pairing {
            Pairing::Halves => first.concat(second),
            Pairing::Adjacent => first.reshape(&[pairs, 1]).concat(second.reshape(&[pairs, 1])).flatten(),
        };
        let cos = per_element(cos, cos);
        let signed_sin = per_element(-sin, sin);
        Self { cos, signed_sin, pairing, coordinates, frequencies, magnitude: 1.0 }
    }

    /// For each token, the rotation at the start of the block of `block` tokens that ends with it.
    pub fn at_start_of(self, block: usize) -> Self {
        Self::at(self.coordinates - (block - 1) as f32, self.frequencies, self.pairing).stretched(self.magnitude)
    }

    /// Like [`at_start_of`](Self::at_start_of), for coordinates that need not count up by one, as in images. It keeps
    /// the last tokens' coordinates in state that it declares in `s`.
    pub fn remembered_at_start_of(self, s: Scope<'g>, block: usize) -> Self {
        let coordinates = if block > 1 { delayed(s, self.coordinates, block - 1) } else { self.coordinates };
        Self::at(coordinates, self.frequencies, self.pairing).stretched(self.magnitude)
    }

    /// The number of elements of a head that are rotated, known as `rotary_dim`.
    pub fn width(&self) -> usize {
        self.cos.shape().width()
    }

    /// The inverse rotation.
    pub fn reversed(self) -> Self {
        Self { signed_sin: -self.signed_sin, ..self }
    }

    /// Like [`apply`](Self::apply), but rotates the trailing elements of each head.
    pub fn apply_to_tail(&self, x: Value<'g>) -> Value<'g> {
        let head_dim = x.shape().last();
        match head_dim.saturating_sub(self.width()) {
            0 => self.apply(x),
            unrotated => x.scoped("rope", |x| x.slice(0..unrotated).concat(self.rotate(x.slice(unrotated..head_dim)))),
        }
    }

    /// This rotation, which also multiplies the rotated elements by `magnitude`, as YaRN's `attention_factor` does.
    pub fn stretched(self, magnitude: f32) -> Self {
        if magnitude == 1.0 {
            return self;
        }
        let cos = self.cos * magnitude;
        let signed_sin = self.signed_sin * magnitude;
        Self { cos, signed_sin, magnitude: self.magnitude * magnitude, ..self }
    }

    /// Rotates the leading elements of each head of `x`, which is `[heads, head_dim]`. A pair `(a, b)` becomes
    /// `(a cos − b sin, b cos + a sin)`.
    pub fn apply(&self, x: Value<'g>) -> Value<'g> {
        x.scoped("rope", |x| self.rotate(x))
    }

    fn rotate(&self, x: Value<'g>) -> Value<'g> {
        let rotary_dim = self.width();
        let head_dim = x.shape().last();
        let rotary = x.slice(0..rotary_dim);
        let partners = match self.pairing {
            Pairing::Halves => rotary.slice(rotary_dim / 2..rotary_dim).concat(rotary.slice(0..rotary_dim / 2)),
            Pairing::Adjacent => rotary.pair_swap(),
        };
        let rotated = rotary * self.cos + partners * self.signed_sin;
        if rotary_dim < head_dim { rotated.concat(x.slice(rotary_dim..head_dim)) } else { rotated }
    }
}
