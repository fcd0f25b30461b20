//! Elementwise primitives over runs of floats. A run's last, partial vector gets the same arithmetic as the others.

use tensorweld_graph::{Binary, Unary};

use crate::math::{self, load_partial, store_partial};
use crate::simd::{LANES, Simd};

/// An operand of an elementwise function: a float for each element, or one for all.
#[derive(Clone, Copy)]
pub(crate) enum Run<'a> {
    Each(&'a [f32]),
    Broadcast(f32),
}

/// Sets `$y` to `$body` of a vector of each operand, which must be at least as long.
macro_rules! map {
    ($s:ident, $y:ident, |$($x:ident),*| $body:expr) => {{
        let (vectors, remainder) = $y.as_chunks_mut::<LANES>();
        $(let $x = $x[..vectors.len() * LANES + remainder.len()].as_chunks::<LANES>();)*
        for (at, y) in vectors.iter_mut().enumerate() {
            $(let $x = $s.load(&$x.0[at]);)*
            $s.store($body, y);
        }
        if !remainder.is_empty() {
            $(let $x = load_partial($s, $x.1, 1.0);)*
            store_partial($s, $body, remainder);
        }
    }};
}

pub(crate) fn unary<S: Simd>(s: S, function: Unary, x: &[f32], y: &mut [f32]) {
    s.enter(
        #[inline(always)]
        move || match function {
            Unary::Neg => map!(s, y, |x| math::neg(s, x)),
            Unary::Exp => map!(s, y, |x| math::exp(s, x)),
            Unary::Sqrt => map!(s, y, |x| s.sqrt(x)),
            Unary::Rsqrt => map!(s, y, |x| s.div(s.splat(1.0), s.sqrt(x))),
            Unary::Sigmoid => map!(s, y, |x| math::sigmoid(s, x)),
            Unary::Softplus => map!(s, y, |x| math::softplus(s, x)),
            // RoPE needs these once per forward pass, for angles in the millions: exact range reduction matters more
            // than speed.
            Unary::Sin => y.iter_mut().zip(x).for_each(|(y, x)| *y = x.sin()),
            Unary::Cos => y.iter_mut().zip(x).for_each(|(y, x)| *y = x.cos()),
        },
    );
}

pub(crate) fn binary<S: Simd>(s: S, function: Binary, a: Run<'_>, b: Run<'_>, y: &mut [f32]) {
    macro_rules! with {
        ($method:ident) => {
            with!($method, a, b)
        };
        ($method:ident, $first:ident, $second:ident) => {
            match ($first, $second) {
                (Run::Each(a), Run::Each(b)) => map!(s, y, |a, b| s.$method(a, b)),
                (Run::Each(a), Run::Broadcast(b)) => map!(s, y, |a| s.$method(a, s.splat(b))),
                (Run::Broadcast(a), Run::Each(b)) => map!(s, y, |b| s.$method(s.splat(a), b)),
                (Run::Broadcast(a), Run::Broadcast(b)) => y.fill(math::lanes(s, s.$method(s.splat(a), s.splat(b)))[0]),
            }
        };
    }
    s.enter(
        #[inline(always)]
        move || match function {
            Binary::Add => with!(add),
            Binary::Sub => with!(sub),
            Binary::Mul => with!(mul),
            Binary::Div => with!(div),
            // This way round, a NaN in the first operand is kept.
            Binary::Max => with!(max, b, a),
            Binary::Min => with!(min, b, a),
        },
    );
}
