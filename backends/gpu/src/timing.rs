//! Times launches by the host's clock, and measures what a device can do at best.

use std::time::Instant;

use tensorweld_codegen::{Ceilings, Result};
use tensorweld_driver::{Binding, Dispatch, Driver, Grid, MatrixUnit};

use crate::emit::emit;
use crate::failed;
use crate::kernels::probe::Probe;

/// Launches are repeated for at least this many seconds, which dwarfs the wait for the device.
const LONG_ENOUGH: f64 = 0.02;
/// More than any device's caches hold.
const STREAMED_BYTES: usize = 1 << 30;
/// Grids to try in turn, until one takes long enough. The last fills any device several times, and would stall a slow one.
const BUSY_CUBES: &[usize] = &[4, 66, 4224];
const TINY_LAUNCHES: usize = 256;

/// The seconds that `dispatches` take together, at the best of a few tries. A very slow run is tried once.
pub(crate) fn time(
    driver: &mut dyn Driver,
    dispatches: Vec<Dispatch>,
    rows: [u32; 2],
    replay: Option<[u32; 2]>,
) -> Result<f64> {
    let recording = driver.record(dispatches, replay).map_err(failed)?;
    let mut repeat = |times: u32| -> Result<f64> {
        let start = Instant::now();
        (0..times).try_for_each(|_| driver.run(recording, rows)).and_then(|()| driver.finish()).map_err(failed)?;
        Ok(start.elapsed().as_secs_f64())
    };
    let mut measure = || -> Result<f64> {
        let (mut times, mut seconds) = (1, repeat(1)?);
        while seconds < LONG_ENOUGH {
            times *= 2;
            seconds = repeat(times)?;
        }
        let tries = if seconds < 100.0 * LONG_ENOUGH { 3 } else { 0 };
        (0..tries).try_fold(seconds, |best, _| Ok(best.min(repeat(times)?))).map(|best| best / f64::from(times))
    };
    let seconds = measure();
    driver.forget(recording);
    seconds
}

/// It takes about a second, and a gigabyte of device memory meanwhile.
pub fn ceilings(driver: &mut dyn Driver) -> Result<Ceilings> {
    let target = driver.target();
    let bytes = STREAMED_BYTES.min(1 << target.buffer_bytes.ilog2());
    let mut bindings = Vec::new();
    for bytes in [bytes, 16] {
        bindings.push(Binding { buffer: driver.allocate(bytes, "a measurement").map_err(failed)?, bytes: 0..bytes });
    }
    // Zeros may be compressed, and they cost less power. These words are also modest floats.
    let noise: Vec<u32> = (0..1 << 16).map(|at: u32| at.wrapping_mul(0x9e37_79b9) >> 8 | 0x3e00_0000).collect();
    for offset in (0..bytes).step_by(4 * noise.len()) {
        let noise = &noise[..noise.len().min((bytes - offset) / 4)];
        driver.write(bindings[0].buffer, offset, bytemuck::cast_slice(noise)).map_err(failed)?;
    }

    // The work done each second by the first grid that takes long enough, or else by the last.
    let mut rate = |probe: Probe, grids: &[usize], launches: usize| -> Result<f64> {
        let kernel = driver.compile(&[&emit(&probe, target, "probe")?], &|_| {}).map_err(failed)?[0];
        let grid = Grid { count: 0, rows_per_cube: 1, fixed: [1, 1] };
        let (dispatch, mut rate) =
            (Dispatch { kernel, bindings: bindings.clone(), grid, work: Default::default() }, 0.0);
        for &cubes in grids {
            let rows = [cubes as u32; 2];
            let seconds = time(driver, vec![dispatch.clone(); launches], rows, Some(rows))?;
            rate = (launches * cubes * probe.work()) as f64 / seconds;
            if seconds > LONG_ENOUGH {
                break;
            }
        }
        Ok(rate)
    };
    let has_tensor_cores = target.matrix == Some(MatrixUnit::TensorCore);
    let ceilings = Ceilings {
        launch: Probe::Read.work() as f64 / rate(Probe::Read, &[1], TINY_LAUNCHES)?,
        bandwidth: rate(Probe::Read, &[bytes / Probe::Read.work()], 1)?,
        int8: rate(if has_tensor_cores { Probe::Int8Tiles } else { Probe::Dots }, BUSY_CUBES, 1)?,
        half: has_tensor_cores.then(|| rate(Probe::HalfTiles, BUSY_CUBES, 1)).transpose()?,
        float: rate(Probe::Floats, BUSY_CUBES, 1)?,
    };
    bindings.iter().for_each(|binding| driver.free(binding.buffer));
    Ok(ceilings)
}
