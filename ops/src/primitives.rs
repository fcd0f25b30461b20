//! The reference for every row primitive.

use tensorweld_graph::{Binary, Primitive, Reduction, Shape, Unary};

/// One row of a primitive's result, which has `shape`, from one row of each input.
///
/// Quantisation gives the floats that the codes stand for.
pub fn evaluate_row(primitive: Primitive, inputs: &[(&[f32], Shape)], shape: Shape) -> Vec<f32> {
    let (x, x_shape) = inputs[0];
    let each_element = |element: &dyn Fn(usize) -> f32| (0..shape.width()).map(element).collect();
    match primitive {
        Primitive::Unary(function) => x.iter().map(|&x| unary(function, x.into()) as f32).collect(),
        Primitive::Binary(function) => {
            each_element(&|at| binary(function, broadcast(inputs[0], shape, at), broadcast(inputs[1], shape, at)))
        }
        Primitive::Reduce { reduction, axis } => {
            let [_, along, after] = x_shape.around(axis);
            each_element(&|at| {
                let line = (0..along).map(|i| x[(at / after * along + i) * after + at % after]);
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
            each_element(&|at| x[(at / after % first * second + at / after / first) * after + at % after])
        }
        Primitive::PairSwap => each_element(&|at| x[at ^ 1]),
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

/// The element of an input that stretches to index `at` of `shape`.
fn broadcast((x, own): (&[f32], Shape), shape: Shape, at: usize) -> f32 {
    let ([_, middle, inner], [own_outer, own_middle, own_inner]) = (shape.padded(), own.padded());
    let (i, j, k) = (at / inner / middle, at / inner % middle, at % inner);
    x[(i % own_outer * own_middle + j % own_middle) * own_inner + k % own_inner]
}

/// Sylvester's construction: `H₂ₙ (a, b) = (Hₙ a + Hₙ b, Hₙ a − Hₙ b) / √2`.
fn hadamard(x: &[f32]) -> Vec<f32> {
    fn unnormalised(x: &[f32]) -> Vec<f64> {
        if let [only] = x {
            return vec![f64::from(*only)];
        }
        let (a, b) = x.split_at(x.len() / 2);
        let (a, b) = (unnormalised(a), unnormalised(b));
        [1.0, -1.0].iter().flat_map(|sign| a.iter().zip(&b).map(move |(a, b)| a + sign * b)).collect()
    }
    unnormalised(x).iter().map(|y| (y / (x.len() as f64).sqrt()) as f32).collect()
}

fn sinkhorn(matrix: &[f32], rounds: usize, margin: f32) -> Vec<f32> {
    let mut matrix = matrix.to_vec();
    for half in 1..2 * rounds {
        let line = |at: usize| if half % 2 == 0 { at / 4 } else { at % 4 };
        let mut sums = [margin; 4];
        matrix.iter().enumerate().for_each(|(at, x)| sums[line(at)] += x);
        matrix.iter_mut().enumerate().for_each(|(at, x)| *x /= sums[line(at)]);
    }
    matrix
}

fn quantise(group: &[f32]) -> Vec<f32> {
    let peak = group.iter().fold(f32::MIN_POSITIVE * 127.0, |peak, x| peak.max(x.abs()));
    group.iter().map(|x| (x * (127.0 / peak)).round_ties_even() * (peak / 127.0)).collect()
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
        let (from, to) = (Shape::new(&[2, 3, 2]).unwrap(), Shape::new(&[3, 2, 2]).unwrap());
        let want = [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11].map(|i: u8| f32::from(i));
        assert_eq!(evaluate_row(Primitive::Transpose, &[(&x, from)], to), want);
    }
}
