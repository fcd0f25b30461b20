//! Runs every kernel case against the reference, and checks that its bits are the same in batches of every size.

use std::thread;

use anyhow::Result;
use tensorweld_codegen::fuse;
use tensorweld_driver::Adapter;
use tensorweld_gpu::{Compiled, Precision, Settings};
use tensorweld_reference::testing::{Check, SCHEDULES, suite};

/// Prints a line for each case, and returns how many failed.
///
/// The cases' tolerances are for single precision. With less, an error is printed and need only be finite.
pub fn check_kernels(adapter: &Adapter, precision: Precision) -> usize {
    let run = |check: &Check| -> Result<f32> {
        let settings =
            Settings { target: adapter.target, batch: 512, context: 512, sequences: 1, cache: check.cache, precision };
        let compiled = Compiled::new(fuse(check.case.lowered(check.rounding)), settings)?;
        let mut gpu =
            compiled.load(adapter.open()?, &check.case.checkpoint, tensorweld_codegen::LoadSettings::DEFAULT)?;
        let got = check.results(&mut gpu);
        let error = check.accuracy(&got, &check.expected()).map_err(anyhow::Error::msg)?;
        for chunks in SCHEDULES {
            check.exactness(&mut gpu, chunks, &got).map_err(anyhow::Error::msg)?;
        }
        check.rollback(&mut gpu, &got).map_err(anyhow::Error::msg)?;
        Ok(error)
    };
    let report = |mut check: Check| {
        if precision != Precision::Single {
            check.tolerance = f32::MAX;
        }
        let outcome = run(&check);
        match &outcome {
            Ok(error) => println!("  ok      {error:7.1e}  {}", check.name),
            Err(fault) => println!("  FAILED           {fault:#}"),
        }
        outcome.is_err()
    };
    // Most of the time goes to compiling, so the cores share out the cases.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let share = |first| suite::all().skip(first).step_by(cores).map(report).filter(|&failed| failed).count();
    thread::scope(|scope| {
        let threads: Vec<_> = (0..cores).map(|first| scope.spawn(move || share(first))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or(1)).sum()
    })
}
