//! The reference implementation of every row primitive.

use tensorweld_graph::{Binary, Primitive, Reduction, Shape, Unary};

/// Computes one row of a primitive's result, which has `shape`, from one row of each operand.
///
/// Quantisation gives the floats that its codes stand for.
pub fn evaluate_row(primitive: Primitive, inputs: &[(&[f32], Shape)], shape: Shape) -> Vec<f32> {
    let (x, x_shape) = inputs[0];
    let each_element = |element: &dyn Fn(usize) -> f32| (0..shape.width()).map(element).collect();
    match primitive {
        Primitive::Unary(function) => x.iter().map(|&x| unary(function, x.into()) as f32).collect(),
        Primitive::Binary(function) => each_element(&|index| {
            binary(function, broadcast(inputs[0], shape, index), broadcast(inputs[1], shape, index))
        }),
        Primitive::Reduce { reduction, axis } => {
            let [_, along, after] = x_shape.around(axis);
            each_element(&|index| {
                let line = (0..along).map(|i| x[(index / after * along + i) * after + index % after]);
                match reduction {
                    Reduction::Sum => line.map(f64::from).sum::<f64>() as f32,
                    Reduction::Max => line.fold(f32::NEG_INFINITY, f32::max),
                }
            })
        }
        Primitive::Reshape(_) => x.to_vec(),
        Primitive::Slice { axis, start, length } => {
            let [_, along, after] = x_shape.around(axis);
            x.chunks(along * after).flat_map(|run| &run[start * after..][..length * after]).copied().collect()
        }
        Primitive::Concat { axis } => {
            let [before, ..] = shape.around(axis);
            let runs = |run: usize| inputs.iter().flat_map(move |(x, _)| x.chunks(x.len() / before).nth(run));
            (0..before).flat_map(runs).flatten().copied().collect()
        }
        Primitive::Transpose => {
            let [first, second, after] = x_shape.around(1);
            each_element(&|index| x[(index / after % first * second + index / after / first) * after + index % after])
        }
        Primitive::PairSwap => each_element(&|index| x[index ^ 1]),
        Primitive::Gather => inputs[1].0.iter().map(|index| x[(index.to_bits() as usize).min(x.len() - 1)]).collect(),
        Primitive::Hadamard { block } => x.chunks(block).flat_map(hadamard).collect(),
        Primitive::Sinkhorn { rounds } => sinkhorn(x, rounds, inputs[1].0[0]),
        Primitive::Quantise { group } => x.chunks(group).flat_map(quantise).collect(),
    }
}

fn unary(function: Unary, x: f64) -> f64 {
    match function {
        Unary::Neg => -x,
        Unary::Exp => x.exp(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => x.sqrt().recip(),
        Unary::Sigmoid => (1.0 + (-x).exp()).recip(),
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
    }
}

fn binary(function: Binary, a: f32, b: f32) -> f32 {
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Max => a.max(b),
        Binary::Min => a.min(b),
    }
}

/// The element of an operand that is broadcast to the flat `index` of a result of `shape`.
fn broadcast((x, x_shape): (&[f32], Shape), shape: Shape, index: usize) -> f32 {
    let [_, middle, inner] = shape.padded();
    let [x_outer, x_middle, x_inner] = x_shape.padded();
    let i = index / inner / middle;
    let j = index / inner % middle;
    let k = index % inner;
    x[(i % x_outer * x_middle + j % x_middle) * x_inner + k % x_inner]
}

/// The normalised Hadamard transform, by Sylvester's construction: `H₂ₙ (a, b) = (Hₙ a + Hₙ b, Hₙ a − Hₙ b) / √2`.
fn hadamard(x: &[f32]) -> Vec<f32> {
    fn unnormalised(x: &[f32]) -> Vec<f64> {
        if let [only] = x {
            return vec![f64::from(*only)];
        }
        let (a, b) = x.split_at(x.len() / 2);
        let a = unnormalised(a);
        let b = unnormalised(b);
        [1.0, -1.0].iter().flat_map(|sign| a.iter().zip(&b).map(move |(a, b)| a + sign * b)).collect()
    }
    unnormalised(x).iter().map(|y| (y / (x.len() as f64).sqrt()) as f32).collect()
}

/// Sinkhorn-Knopp normalisation of a row-major `[4, 4]` matrix: the columns, and then rows and columns in turn.
fn sinkhorn(matrix: &[f32], rounds: usize, eps: f32) -> Vec<f32> {
    let mut matrix = matrix.to_vec();
    for half_round in 1..2 * rounds {
        let row_or_column = |index: usize| if half_round % 2 == 0 { index / 4 } else { index % 4 };
        let mut sums = [eps; 4];
        for (index, x) in matrix.iter().enumerate() {
            sums[row_or_column(index)] += x;
        }
        for (index, x) in matrix.iter_mut().enumerate() {
            *x /= sums[row_or_column(index)];
        }
    }
    matrix
}

/// Rounds a group to symmetric int8 codes with one scale, and returns the floats that those stand for.
fn quantise(group: &[f32]) -> Vec<f32> {
    let max_abs = group.iter().fold(f32::MIN_POSITIVE * 127.0, |max_abs, x| max_abs.max(x.abs()));
    group.iter().map(|x| (x * (127.0 / max_abs)).round_ties_even() * (max_abs / 127.0)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hadamard_is_the_matrix_of_popcount_signs() {
        let x: Vec<f32> = (0..16u8).map(|i| f32::from(i * i % 7) - 2.5).collect();
        for (row, got) in hadamard(&x).into_iter().enumerate() {
            let sign = |column: usize| if (row & column).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
            assert_eq!(got, (0..16).map(|column| sign(column) * x[column]).sum::<f32>() / 4.0);
        }
    }

    #[test]
    fn softplus_does_not_overflow() {
        assert_eq!(unary(Unary::Softplus, 1000.0), 1000.0);
        assert_eq!(unary(Unary::Softplus, 0.0), std::f64::consts::LN_2);
    }

    #[test]
    fn transposing_moves_whole_inner_runs() {
        let x: Vec<f32> = (0..12u8).map(f32::from).collect();
        let from = Shape::new(&[2, 3, 2]).unwrap();
        let to = Shape::new(&[3, 2, 2]).unwrap();
        let want = [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11].map(|i: u8| f32::from(i));
        assert_eq!(evaluate_row(Primitive::Transpose, &[(&x, from)], to), want);
    }
}
