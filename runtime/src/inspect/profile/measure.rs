//! Times a loaded model's steps, and counts their work.

use tensorweld_codegen::{Ceilings, ComputeType, Observation, Step, ThreadUsage, Work};
use tensorweld_cpu::{CpuBackend, Isa};
use tensorweld_graph::{Cost, DType, Graph, Rows, Workload};

use super::report::{VERSION, sum_by_kind};
use super::{DeviceCeilings, Profile, ProfileOptions, StepProfile};
use crate::kv_cache::Sequence;
use crate::runner::{LocatedStep, LogitsFor, ModelRunner, Observed, SequenceInput};
use crate::sampling::SamplerState;
use crate::scheduler::Scheduler;
use crate::{Error, Model, Result, StepShape};

/// The time that the runs take together, if their number is left open.
const TARGET_SECONDS: f64 = 2.0;
const MAX_REPEATS: usize = 200;

/// The timed forward passes of a profile.
struct Runs {
    /// The quicker half of them.
    quickest: Vec<Observed>,
    /// The last, after which a GPU timed its kernels.
    last: Observed,
}

impl Runs {
    fn mean(&self, seconds: impl Fn(&Observed) -> f64) -> f64 {
        self.quickest.iter().map(seconds).sum::<f64>() / self.quickest.len() as f64
    }
}

impl Model {
    /// Times one forward pass on random tokens, and measures the devices' ceilings. Replies wait meanwhile.
    ///
    /// The CPU's steps are timed as they run. A GPU's are timed apart, each kernel on all of its layers back to back,
    /// since waiting for every launch would take longer than most of them do.
    pub fn profile(&self, options: &ProfileOptions) -> Result<Profile> {
        let Scheduler { runner, prefix_cache, .. } = &mut *self.worker.lock();
        let depth = options.depth;
        let max_tokens = runner.max_batch_tokens();
        let whole_batch = max_tokens.min(runner.context.saturating_sub(depth)).max(1);
        let tokens = options.tokens.unwrap_or(if options.shape == StepShape::Decode { 1 } else { whole_batch });
        if !(1..=max_tokens).contains(&tokens) || options.repeats == Some(0) {
            let message = format!("a profile needs a batch of 1 to {max_tokens} tokens, and at least one repeat");
            return Err(Error::InvalidOption(message));
        }
        runner.check_fits(depth.saturating_add(tokens))?;
        let sampler = SamplerState::new(self.file.sampling()?, 0, Vec::new())?;
        let mut sequence = Sequence::default();
        prefix_cache.reserve(runner, &mut sequence, depth + tokens)?;
        let runs = time_runs(runner, &mut sequence, &sampler, tokens, options);
        runner.free(sequence);
        let runs = runs?;
        let ceilings = measure_ceilings(runner)?;

        let layout = &self.layout;
        // On average, a row attends to half of its own batch.
        let attended = depth + tokens.div_ceil(2);
        let workload = Workload::new(tokens as u64, layout.kv_cache.bits().div_ceil(8) as u64, attended as u64);
        let profile_step = |located: LocatedStep| {
            let compute_type = runs.last.devices[located.device].compute_types.get(&located.index).copied();
            let counted = count_work(layout.graph(), located.step, workload, ceilings[located.device], compute_type);
            with_timings(counted, &located, &runs)
        };
        let mut steps: Vec<StepProfile> = layout.steps().map(profile_step).collect();
        steps.push(sampling_profile(layout.head_device, &runs));

        let devices = layout.parts.iter().zip(ceilings);
        Ok(Profile {
            version: VERSION,
            model: self.file.name(),
            tokens,
            depth,
            wall_seconds: runs.mean(|run| run.seconds),
            ceilings: devices.map(|(part, ceilings)| device_ceilings(&part.label, ceilings)).collect(),
            kinds: sum_by_kind(&steps),
            steps,
        })
    }
}

/// Fills the context to the profile's depth, and then runs the same forward pass several times after a warm-up.
fn time_runs(
    runner: &mut ModelRunner,
    sequence: &mut Sequence,
    sampler: &SamplerState,
    tokens: usize,
    options: &ProfileOptions,
) -> Result<Runs> {
    let mut random = fastrand::Rng::with_seed(0);
    let vocabulary = runner.vocabulary as u32;
    let mut random_tokens = |length: usize| Vec::from_iter((0..length).map(|_| random.u32(..vocabulary)));
    let prefix = random_tokens(options.depth);
    for chunk in prefix.chunks(runner.max_batch_tokens()) {
        runner.extend(sequence, chunk, None)?;
    }
    // Recurrent state is not taken back between runs. That changes the results, but not the work.
    let mut run = |is_timed| {
        sequence.set_tokens(&prefix, 0);
        let input = SequenceInput { sequence, tokens: &random_tokens(tokens), logits: LogitsFor::Last };
        runner.observe(input, &[sampler.params()], &Observation { is_timed, ..Observation::default() })
    };
    let warm_up_seconds = run(false)?.seconds;
    let repeats = options.repeats.unwrap_or(((TARGET_SECONDS / warm_up_seconds) as usize).clamp(2, MAX_REPEATS));
    // Timing a GPU's kernels spoils the state, so it comes last. The forward pass before it still counts.
    let mut quickest = (1..=repeats).map(|nth| run(nth == repeats)).collect::<Result<Vec<_>>>()?;
    let last = quickest[repeats - 1].clone();
    quickest.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    quickest.truncate(repeats.div_ceil(2));
    Ok(Runs { quickest, last })
}

/// The ceilings of each device. The reference measures none, and is judged against one thread of the CPU.
fn measure_ceilings(runner: &mut ModelRunner) -> Result<Vec<Ceilings>> {
    let mut ceilings = runner.executor.ceilings().map_err(Error::from_backend)?;
    if ceilings.is_empty() {
        let one_thread =
            CpuBackend { isa: Isa::best(None), threads: 1, rounds_to_bf16: false, resident_expert_bytes: 0 };
        ceilings.push(one_thread.ceilings().map_err(Error::from_backend)?);
    }
    Ok(ceilings)
}

fn device_ceilings(device: &str, ceilings: Ceilings) -> DeviceCeilings {
    DeviceCeilings {
        device: device.to_owned(),
        bytes_per_second: ceilings.bandwidth,
        int8_per_second: ceilings.int8,
        half_per_second: ceilings.half,
        float_per_second: ceilings.float,
        launch_seconds: ceilings.launch,
    }
}

/// All that can be said of a step without running it. Unless its device names a `compute_type`, it multiplies in the
/// type that it reads.
fn count_work(
    graph: &Graph,
    step: &Step,
    workload: Workload,
    ceilings: Ceilings,
    compute_type: Option<ComputeType>,
) -> StepProfile {
    let Cost { macs, bytes: anchor_bytes } = step.nodes.iter().map(|&id| graph.cost(id, workload, 1)).sum();
    // An anchor's cost has its own weights. Other steps also read small shared values, such as a norm's gain.
    let shared_operands = step.reads.iter().map(|&id| graph[id].ty).filter(|ty| ty.rows == Rows::Shared);
    let shared_bytes = match step.work {
        Work::Anchor(_) => 0,
        _ => shared_operands.map(|ty| 4 * ty.width()).sum(),
    };
    let elements_per_row = match &step.work {
        Work::Rows(program) => program.instructions.iter().map(|instruction| instruction.ty.width()).sum(),
        _ => 0,
    };
    let rows = if step.rows == Rows::Outputs { 1 } else { workload.rows };
    let bytes = anchor_bytes + shared_bytes as u64;
    let operations = macs + rows * elements_per_row as u64;

    let has_state = step.nodes.iter().any(|&id| graph.state_of(id).is_some());
    let reads_int8 = step.reads.iter().any(|&id| matches!(graph[id].ty.dtype, DType::Int8 { .. }));
    let peak_rate =
        ceilings.rate(compute_type.unwrap_or(if reads_int8 { ComputeType::Byte } else { ComputeType::Float }));
    StepProfile {
        name: step.name.clone(),
        op: step.op(graph).into(),
        count: 1,
        bytes,
        weight_bytes: if has_state { 0 } else { bytes },
        operations,
        ideal_seconds: (bytes as f64 / ceilings.bandwidth).max(operations as f64 / peak_rate),
        ..StepProfile::default()
    }
}

/// Adds what the runs measured of a step to what was counted of it.
fn with_timings(counted: StepProfile, located: &LocatedStep, runs: &Runs) -> StepProfile {
    let &LocatedStep { device, index, .. } = located;
    let seconds_in = |run: &Observed| run.devices[device].seconds.get(&index).copied();
    let threads_in = |run: &Observed| run.devices[device].thread_usage.get(&index).copied();
    // A GPU has times only from the last run.
    let seconds = runs.mean(|run| seconds_in(run).or(seconds_in(&runs.last)).unwrap_or(0.0));
    let serial_seconds =
        runs.mean(|run| threads_in(run).zip(seconds_in(run)).map_or(0.0, |(parallel, all)| all - parallel.seconds));
    let ThreadUsage { barriers, pieces, .. } = threads_in(&runs.last).unwrap_or_default();
    StepProfile { device, seconds, barriers: barriers as u64, serial_seconds, pieces, ..counted }
}

/// The entry for sampling, which is no fused step. On a CPU, one thread does it.
fn sampling_profile(device: usize, runs: &Runs) -> StepProfile {
    let seconds = runs.mean(|run| run.sampling_seconds);
    let is_on_cpu = !runs.last.devices[device].thread_usage.is_empty();
    StepProfile {
        name: "sample".to_owned(),
        op: "sample".to_owned(),
        device,
        count: 1,
        seconds,
        serial_seconds: if is_on_cpu { seconds } else { 0.0 },
        ..StepProfile::default()
    }
}
