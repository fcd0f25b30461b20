//! The check at load that an expert gives the same bits on the GPU as on the CPU, and the measurement of what each way
//! of running it costs.
//!
//! One step of each kind runs on both devices, with a few of its own experts and with random activations.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytemuck::{cast_slice, cast_slice_mut};
use tensorweld_codegen::offload::{Offload, OffloadedStep};
use tensorweld_codegen::{Bucket, Result};
use tensorweld_driver::{Binding, Driver, KernelId};
use tensorweld_graph::{Batch, NodeId, PAGE_TOKENS, Rows};

use super::cache::{StepCache, share_slots};
use super::offloader::Offloader;
use super::pass::{Pass, PlacedExperts};
use super::stream::{Stream, StreamedStep};
use super::weights::{ExpertCopy, HostWeights, allocate, await_upload, slot_table};
use crate::compiled::Compiled;
use crate::device_error;
use crate::executor::buffers::Buffers;

/// The most experts that a probe takes.
const MAX_PROBE_EXPERTS: usize = 8;

/// What the work of one step costs, in seconds.
#[derive(Debug, Clone, Copy, Default)]
struct Costs {
    /// For the CPU to read one expert from memory, and multiply one row by it.
    cpu_read: f64,
    /// For the CPU to multiply a row by an expert that many rows share.
    cpu_product: f64,
    /// For the GPU to do that.
    gpu_product: f64,
    /// To copy one expert to the GPU.
    upload: f64,
}

impl Costs {
    /// The seconds that streaming saves in a forward pass of `tokens`, if a share of the experts is `uncached`. All
    /// experts are taken to be equally likely.
    fn saved_by_streaming(self, step: &OffloadedStep, uncached: f64, tokens: usize) -> f64 {
        let experts = step.experts as f64;
        let products = (tokens * step.top_k) as f64;
        let distinct = experts * (1.0 - (1.0 - step.top_k as f64 / experts).powf(tokens as f64));
        let on_cpu = uncached * (distinct * self.cpu_read).max(products * self.cpu_product);
        let beside_cpu = on_cpu.max((1.0 - uncached) * products * self.gpu_product);
        beside_cpu - (uncached * experts * self.upload).max(products * self.gpu_product)
    }
}

/// The parts of a loaded model that probes run on.
struct Device<'a> {
    driver: &'a mut dyn Driver,
    compiled: &'a Compiled,
    buffers: &'a mut Buffers,
    kernels: &'a [KernelId],
}

/// Checks and measures the device, and then sets up the expert cache and the stream. If the GPU's bits differ from the
/// CPU's there is neither, and every expert stays on the CPU.
pub(crate) fn calibrate(
    offloader: &mut Offloader,
    driver: &mut dyn Driver,
    compiled: &Compiled,
    buffers: &mut Buffers,
    kernels: &[KernelId],
) -> Result<()> {
    let Some(offload) = &compiled.offload else { return Ok(()) };
    let steps = offload.host.steps();
    let buffer_bytes = compiled.settings.target.buffer_bytes;
    let fits = steps.iter().flat_map(|step| &step.stacks).all(|stack| stack.expert_bytes <= buffer_bytes);
    let mut costs = None;
    if fits && offload.cache_bytes.max(offload.stream_bytes) > 0 {
        costs = Device { driver, compiled, buffers, kernels }.probe_all(&mut offloader.host, offload)?;
    }
    let shares = share_slots(steps, if costs.is_some() { offload.cache_bytes } else { 0 }, buffer_bytes);
    for (index, (step, &slots)) in steps.iter().zip(&shares).enumerate() {
        offloader.caches.push(StepCache::new(driver, &mut offloader.host, index, step, slots)?);
    }
    let Some(costs) = costs else { return Ok(()) };

    // The few rows that give outputs never pay for a stream.
    let streamed = steps.iter().enumerate().filter_map(|(index, step)| {
        let fused = &compiled.fused.steps[step.index];
        let is_streamed = fused.rows == Rows::Tokens && shares[index] < step.experts;
        is_streamed.then(|| StreamedStep { index, step, entry: fused.entry(&compiled.fused.graph) })
    });
    let streamed = Vec::from_iter(streamed);
    let pays = |&tokens: &usize| {
        let saved = |&StreamedStep { index, step, .. }: &StreamedStep<'_>| {
            costs[index].saved_by_streaming(step, 1.0 - shares[index] as f64 / step.experts as f64, tokens)
        };
        offload.always_streams || streamed.iter().map(saved).sum::<f64>() > 0.0
    };
    let min_tokens = (Bucket::SMALL_BATCH + 1..=compiled.max_bucket().tokens).find(pays);
    if let Some(tokens) = min_tokens {
        offloader.stream = Stream::new(driver, &streamed, offload.stream_bytes)?;
        offloader.min_streamed_tokens = tokens;
    }
    match (min_tokens, &offloader.stream) {
        _ if streamed.is_empty() || offload.stream_bytes == 0 => {}
        (Some(tokens), Some(_)) => {
            tracing::info!("experts are streamed to the GPU in batches of {tokens} tokens or more")
        }
        (Some(_), None) => tracing::info!("experts are not streamed, as the GPU has no room for two of them"),
        (None, _) => tracing::info!("experts are not streamed, as the CPU measured quicker at every batch size"),
    }
    Ok(())
}

impl Device<'_> {
    /// The costs of each step, or `None` if the bits of any differ.
    fn probe_all(&mut self, host: &mut HostWeights, offload: &Offload) -> Result<Option<Vec<Costs>>> {
        let mut by_kind = HashMap::new();
        let mut costs = Vec::new();
        for (index, step) in offload.host.steps().iter().enumerate() {
            let kind = Vec::from_iter(step.stacks.iter().map(|stack| stack.program.name.as_str())).join(" and ");
            if !by_kind.contains_key(&kind) {
                let Some(own) = self.probe(host, index, step)? else {
                    tracing::warn!(
                        "the GPU gives other bits than the CPU for experts in {kind}, so every offloaded expert stays \
                         on the CPU, with no expert cache and no streaming, which is slower"
                    );
                    offload.counters.is_cpu_only.store(true, Relaxed);
                    return Ok(None);
                };
                by_kind.insert(kind.clone(), own);
            }
            costs.push(by_kind[&kind]);
        }
        Ok(Some(costs))
    }

    /// Runs the step at `index` with one row and with many. Returns its costs, or `None` if its bits differ.
    fn probe(&mut self, host: &mut HostWeights, index: usize, step: &OffloadedStep) -> Result<Option<Costs>> {
        let largest = step.stacks.iter().map(|stack| stack.expert_bytes).fold(1, usize::max);
        let experts = step
            .top_k
            .min(step.experts)
            .min(MAX_PROBE_EXPERTS)
            .min(self.compiled.settings.target.buffer_bytes / largest);
        let slots = slot_table(self.driver, 0..experts, step.experts)?;
        let weights =
            step.stacks.iter().map(|stack| allocate(self.driver, experts * stack.expert_bytes, "a check of experts"));
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let probe = Probe { index, step, experts, slots, weights };

        let largest_bucket = self.compiled.max_bucket();
        let is_per_token = self.compiled.fused.steps[step.index].rows == Rows::Tokens;
        let rows = PAGE_TOKENS.min(if is_per_token { largest_bucket.tokens } else { largest_bucket.outputs });
        // The first upload pins the memory, and a kernel's first launch may load it.
        probe.upload(self.driver, host)?;
        let upload = probe.upload(self.driver, host)?;
        let one = self.compare(host, &probe, 1)?;
        let warm_up = self.compare(host, &probe, rows)?;
        let many = self.compare(host, &probe, rows)?;
        for binding in probe.weights.iter().chain([&probe.slots]) {
            self.driver.free(binding.buffer);
        }
        let products = (rows * step.top_k) as f64;
        Ok((one.is_equal && warm_up.is_equal && many.is_equal).then_some(Costs {
            cpu_read: one.cpu_seconds / experts as f64,
            cpu_product: many.cpu_seconds.min(warm_up.cpu_seconds) / products,
            gpu_product: many.gpu_seconds.min(warm_up.gpu_seconds) / products,
            upload: upload / experts as f64,
        }))
    }

    /// Multiplies so many random rows by a probe's experts, on both devices.
    fn compare(&mut self, host: &mut HostWeights, probe: &Probe<'_>, rows: usize) -> Result<Comparison> {
        let &Probe { index, step, experts, .. } = probe;
        let Self { compiled, kernels, .. } = *self;
        let outputs = if compiled.fused.steps[step.index].rows == Rows::Outputs { rows } else { 0 };
        let mut batch = Batch::default();
        batch.push(0, 0, &vec![0; rows], &[0], outputs);
        let bucket =
            compiled.buckets.iter().find(|bucket| bucket.plan.bucket.admits(&batch)).expect("the largest admits it");
        self.buffers.write_batch(self.driver, bucket.plan.bucket, &batch, false).map_err(device_error)?;
        let rows_of_pass = [rows as u32, outputs as u32];
        let mut pass =
            Pass { driver: self.driver, compiled, buffers: self.buffers, kernels, bucket, rows: rows_of_pass };

        let chosen = Vec::from_iter((0..rows * step.top_k).map(|nth| (nth % experts) as u32));
        let choice = pass.chosen(index);
        write(&mut pass, index, choice, cast_slice(&chosen))?;
        for input in &step.inputs {
            let floats = Vec::from_iter((0..rows * compiled.fused.graph[input.floats].ty.width()).map(noise));
            write(&mut pass, index, input.floats, cast_slice(&floats))?;
        }
        pass.prepare(index).map_err(device_error)?;
        let inputs =
            pass.packed_inputs(index).iter().map(|binding| read(pass.driver, binding)).collect::<Result<Vec<_>>>()?;

        let clock = Instant::now();
        pass.multiply(index, probe.placed()).and_then(|()| pass.driver.finish()).map_err(device_error)?;
        let gpu_seconds = clock.elapsed().as_secs_f64();
        let clock = Instant::now();
        let on_cpu = host.experts.multiply(index, &chosen, &[], &inputs);
        let cpu_seconds = clock.elapsed().as_secs_f64();

        let mut is_equal = true;
        for (&id, on_cpu) in pass.fused(index).writes.iter().zip(on_cpu) {
            let binding = pass.value(index, id);
            // Damaged weights give infinities and NaNs, whose bits mean nothing.
            let agree = |(&bits, want): (&u32, &f32)| bits == want.to_bits() || !want.is_finite();
            is_equal &= read(pass.driver, &binding)?.iter().zip(on_cpu).all(agree);
        }
        Ok(Comparison { is_equal, cpu_seconds, gpu_seconds })
    }
}

/// The first few experts of a step, with room for them on the device.
struct Probe<'a> {
    /// The index among the offloaded steps.
    index: usize,
    step: &'a OffloadedStep,
    experts: usize,
    slots: Binding,
    /// The buffer of each stack.
    weights: Vec<Binding>,
}

impl Probe<'_> {
    /// Copies the experts to the device, and returns the seconds that it took.
    fn upload(&self, driver: &mut dyn Driver, host: &mut HostWeights) -> Result<f64> {
        let copies = self.weights.iter().enumerate().flat_map(|(stack, &Binding { buffer, .. })| {
            (0..self.experts).map(move |expert| ExpertCopy { stack, expert, buffer, slot: expert })
        });
        let clock = Instant::now();
        let mut upload = host.upload(driver, self.index, self.step, copies)?;
        await_upload(driver, &mut upload)?;
        driver.finish().map_err(device_error)?;
        Ok(clock.elapsed().as_secs_f64())
    }

    fn placed(&self) -> impl Iterator<Item = PlacedExperts> {
        let placed = |(stack, weights): (usize, &Binding)| PlacedExperts {
            stack,
            slots: self.slots.clone(),
            weights: weights.clone(),
        };
        self.weights.iter().enumerate().map(placed)
    }
}

struct Comparison {
    is_equal: bool,
    cpu_seconds: f64,
    gpu_seconds: f64,
}

/// A float between −1 and 1 with a full significand.
fn noise(index: usize) -> f32 {
    let hash = (index as u32 + 1).wrapping_mul(0x9e37_79b9);
    (hash ^ hash >> 15).wrapping_mul(0x85eb_ca6b).cast_signed() as f32 / i32::MAX as f32
}

fn write(pass: &mut Pass<'_>, step: usize, id: NodeId, bytes: &[u8]) -> Result<()> {
    let to = pass.value(step, id);
    pass.driver.write(to.buffer, to.bytes.start, bytes).map_err(device_error)
}

fn read(driver: &mut dyn Driver, binding: &Binding) -> Result<Vec<u32>> {
    let mut words = vec![0; binding.bytes.len() / 4];
    driver.read(binding, cast_slice_mut(&mut words)).map_err(device_error)?;
    Ok(words)
}
