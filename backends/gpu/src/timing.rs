//! Times launches by the host's clock, and measures a device's roofline: its peak bandwidth and arithmetic rates.

use std::time::Instant;

use tensorweld_codegen::{Ceilings, Result};
use tensorweld_driver::{Binding, Dispatch, Driver, Grid, MatrixUnit};

use crate::device_error;
use crate::emit::emit;
use crate::kernels::roofline::Microbenchmark;

/// Launches are repeated for at least this many seconds, which dwarfs the wait for the device.
const MIN_SECONDS: f64 = 0.02;
/// The bytes that are read to measure bandwidth, which is more than any device's caches hold.
const STREAMED_BYTES: usize = 1 << 30;
/// Grids to try in turn, until one takes long enough. The last fills any device several times, and would stall a slow
/// one.
const GRID_SIZES: &[usize] = &[4, 66, 4224];
/// The empty launches that are timed together to measure the overhead of one.
const TINY_LAUNCHES: usize = 256;

/// The seconds that `dispatches` take together, at the best of a few tries. A very slow run is tried once. `rows` and
/// `graph_rows` are as [`Driver::run`] and [`Driver::record`] take them.
pub(crate) fn time(
    driver: &mut dyn Driver,
    dispatches: Vec<Dispatch>,
    rows: [u32; 2],
    graph_rows: Option<[u32; 2]>,
) -> Result<f64> {
    let recording = driver.record(dispatches, graph_rows).map_err(device_error)?;
    let mut repeat = |repeats: u32| -> Result<f64> {
        let start = Instant::now();
        for _ in 0..repeats {
            driver.run(recording, rows).map_err(device_error)?;
        }
        driver.finish().map_err(device_error)?;
        Ok(start.elapsed().as_secs_f64())
    };
    let mut measure = || -> Result<f64> {
        let mut repeats = 1;
        let mut seconds = repeat(1)?;
        while seconds < MIN_SECONDS {
            repeats *= 2;
            seconds = repeat(repeats)?;
        }
        let tries = if seconds < 100.0 * MIN_SECONDS { 3 } else { 0 };
        for _ in 0..tries {
            seconds = seconds.min(repeat(repeats)?);
        }
        Ok(seconds / f64::from(repeats))
    };
    let seconds = measure();
    driver.forget(recording);
    seconds
}

/// Measures a device's launch overhead, bandwidth and arithmetic rates. It takes about a second, and a gigabyte of
/// device memory meanwhile.
pub(crate) fn ceilings(driver: &mut dyn Driver) -> Result<Ceilings> {
    let target = driver.target();
    let bytes = STREAMED_BYTES.min(1 << target.buffer_bytes.ilog2());
    let mut bindings = Vec::new();
    for bytes in [bytes, 16] {
        let buffer = driver.allocate(bytes, "a measurement").map_err(device_error)?;
        bindings.push(Binding { buffer, bytes: 0..bytes });
    }
    // Zeros may be compressed, and they cost less power. These words are also modest floats.
    let noise: Vec<u32> = (0..1 << 16).map(|index: u32| index.wrapping_mul(0x9e37_79b9) >> 8 | 0x3e00_0000).collect();
    for offset in (0..bytes).step_by(4 * noise.len()) {
        let noise = &noise[..noise.len().min((bytes - offset) / 4)];
        driver.write(bindings[0].buffer, offset, bytemuck::cast_slice(noise)).map_err(device_error)?;
    }

    // The work done each second by the first grid that takes long enough, or else by the last.
    let mut rate = |benchmark: Microbenchmark, grids: &[usize], launches: usize| -> Result<f64> {
        let kernel = driver.compile(&[&emit(&benchmark, target, "roofline")?], &|_| {}).map_err(device_error)?[0];
        let grid = Grid { row_count_index: 0, rows_per_cube: 1, y: 1, z: 1 };
        let dispatch = Dispatch { kernel, bindings: bindings.clone(), grid, work: Default::default() };
        let mut rate = 0.0;
        for &cubes in grids {
            let rows = [cubes as u32; 2];
            let seconds = time(driver, vec![dispatch.clone(); launches], rows, Some(rows))?;
            rate = (launches * cubes * benchmark.work()) as f64 / seconds;
            if seconds > MIN_SECONDS {
                break;
            }
        }
        Ok(rate)
    };
    let has_tensor_cores = target.matrix == Some(MatrixUnit::TensorCore);
    let ceilings = Ceilings {
        launch: Microbenchmark::Read.work() as f64 / rate(Microbenchmark::Read, &[1], TINY_LAUNCHES)?,
        bandwidth: rate(Microbenchmark::Read, &[bytes / Microbenchmark::Read.work()], 1)?,
        int8: rate(if has_tensor_cores { Microbenchmark::Int8Mma } else { Microbenchmark::Dp4a }, GRID_SIZES, 1)?,
        half: has_tensor_cores.then(|| rate(Microbenchmark::HalfMma, GRID_SIZES, 1)).transpose()?,
        float: rate(Microbenchmark::Fma, GRID_SIZES, 1)?,
    };
    for binding in bindings {
        driver.free(binding.buffer);
    }
    Ok(ceilings)
}
