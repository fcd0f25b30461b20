//! Prints one step's kernels against the device's ceilings, slowest first.

use tensorweld_codegen::{Ceilings, Fused, Step, Work};
use tensorweld_cube::Timing;
use tensorweld_graph::{Batch, Cost, DType, NodeId, Rows, Workload};

/// The bytes that a step must move, activations included, and its multiply-accumulates.
fn cost(Fused { graph, .. }: &Fused, step: &Step, batch: &Batch) -> Cost {
    let positions = batch.segments()[0].positions();
    let context = (positions.start + positions.end).div_ceil(2) as u64;
    let work = Workload::new(batch.rows(Rows::Tokens) as u64, 2, context);
    let activations = |&id: &NodeId| {
        let ty = graph[id].ty;
        let size = match ty.dtype {
            _ if ty.rows == Rows::Shared => 0,
            DType::State => 0,
            DType::Int8 { .. } => 1,
            _ => 4,
        };
        Cost { macs: 0, bytes: (batch.rows(step.rows) * ty.width() * size) as u64 }
    };
    let anchors = step.nodes.iter().map(|&id| graph.cost(id, work, batch.rows(Rows::Outputs) as u64));
    anchors.chain(step.reads.iter().chain(&step.writes).map(activations)).sum()
}

pub fn print(fused: &Fused, batch: &Batch, mut timings: Vec<Timing>, ceilings: Ceilings) {
    timings.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let total: f64 = timings.iter().map(|timing| timing.seconds).sum();
    println!("  share  steps    µs each      GB/s  ceiling    GMAC/s  ceiling  kernel, and its first step");
    for Timing { kernels, steps, seconds } in timings {
        let first = &fused.steps[steps[0]];
        let Cost { macs, bytes } = steps.iter().map(|&step| cost(fused, &fused.steps[step], batch)).sum();
        let (bytes, macs) = (bytes as f64 / seconds, macs as f64 / seconds);
        let peak = if matches!(first.work, Work::Products(_)) { ceilings.int8 } else { ceilings.float };
        println!(
            "{:6.1}% {:6} {:10.1} {:9.1} {:7.0}% {:9.1} {:7.0}%  {}, {}",
            100.0 * seconds / total,
            steps.len(),
            1e6 * seconds / steps.len() as f64,
            bytes / 1e9,
            100.0 * bytes / ceilings.bandwidth,
            macs / 1e9,
            100.0 * macs / peak,
            kernels.join(" + "),
            first.name,
        );
    }
    println!("  the kernels add up to {:.3} ms", 1e3 * total);
}
