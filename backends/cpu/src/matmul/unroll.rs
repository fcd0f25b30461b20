//! Macros that unroll short loops, so that indices are constants and vectors stay in registers.

/// `[body; P]`, with `$p` counting the panels. Unlike `array::from_fn`, it is certain to be inlined.
macro_rules! panels {
    ($s:expr, |$p:ident| $body:expr) => {{
        let mut vectors = [$s.splat_word(0); P];
        for ($p, vector) in vectors.iter_mut().enumerate() {
            *vector = $body;
        }
        vectors
    }};
}

/// Evaluates `$body` for each listed value of `$index`. Unlike a loop, it is certain to make the index a constant.
macro_rules! unrolled {
    ($index:ident in quads => $body:expr) => { unrolled!($index in [0 1 2 3 4 5 6 7] => $body) };
    ($index:ident in tokens => $body:expr) => { unrolled!($index in [0 1 2 3 4 5] => $body) };
    ($index:ident in [$($value:literal)*] => $body:expr) => {{ $({ let $index: usize = $value; $body; })* }};
}
/// `[$body; 2]`, with `$half` counting. Unlike `array::from_fn`, it is certain to be inlined.
macro_rules! halves {
    ($half:ident => $body:expr) => {
        [
            {
                let $half: usize = 0;
                $body
            },
            {
                let $half: usize = 1;
                $body
            },
        ]
    };
}

pub(super) use halves;
pub(super) use panels;
pub(super) use unrolled;
