//! A new anchor with kernels for the CPU and for GPUs: `cargo run --example anchor_kernels`.
//!
//! The GPU kernel needs the `unstable-kernels` feature.

use tensorweld::extend::{Anchor, Call, CpuKernel, GpuKernel, GraphResult, Threads, Type, arity};
use tensorweld::kernels::cubecl::prelude::*;
use tensorweld::kernels::{Buffers, RowKernel, UNITS, cubecl};
use tensorweld::testing::OpTest;

/// The running sum along each row.
#[derive(Debug)]
pub struct CumulativeSum;

impl Anchor for CumulativeSum {
    fn name(&self) -> &'static str {
        "cumulative_sum"
    }

    fn infer(&self, inputs: &[Type]) -> GraphResult<Type> {
        let [x] = arity(inputs)?;
        x.float_axes::<1>("the input").map(|_| x)
    }

    fn reference(&self, call: Call<'_, '_>) {
        let x = call.floats(0);
        let width = call.types[0].width();
        for (index, sum) in call.output.iter_mut().enumerate() {
            let row_start = index - index % width;
            *sum = x[row_start..=index].iter().map(|&x| f64::from(x)).sum::<f64>() as f32;
        }
    }

    fn cpu_kernel(&self) -> Option<&dyn CpuKernel> {
        Some(self)
    }

    fn gpu_kernel(&self, inputs: &[Type]) -> Option<GpuKernel> {
        Some(CumulativeSumOnGpu { width: inputs[0].width() }.boxed())
    }
}

/// Each thread takes whole rows, so the order of a sum does not depend on the number of threads.
impl CpuKernel for CumulativeSum {
    fn run(&self, call: Call<'_, '_>, threads: &mut dyn Threads) {
        let x = call.floats(0);
        let width = call.types[0].width();
        threads.for_chunks(call.output, width, &|row, sums| {
            let mut total = 0.0;
            for (sum, x) in sums.iter_mut().zip(&x[row * width..]) {
                total += x;
                *sum = total;
            }
        });
    }
}

/// The GPU kernel, for rows of `width` values.
#[derive(Debug)]
struct CumulativeSumOnGpu {
    width: usize,
}

impl RowKernel for CumulativeSumOnGpu {
    fn define(&self, scope: &mut Scope, Buffers { row, inputs, output }: Buffers) {
        cumulative_sum::expand(scope, row, inputs[0].clone(), output, self.width);
    }
}

/// One cube (a CUDA block) takes each row. Each of its units (threads) takes every `UNITS`th element, and adds up the
/// values up to that element in ascending order.
#[cube]
fn cumulative_sum(row: usize, x: &Array<f32>, sums: &mut Array<f32>, #[comptime] width: usize) {
    for index in range_stepped(UNIT_POS_X as usize, width, UNITS) {
        let mut total = 0.0f32;
        for earlier in 0..index + 1 {
            total += x[row * width + earlier];
        }
        sums[row * width + index] = total;
    }
}

fn main() -> tensorweld::Result<()> {
    for outcome in OpTest::new(&[&[300]]).run(|s, inputs| s.anchor(CumulativeSum, inputs))? {
        println!("{outcome}");
    }
    Ok(())
}
