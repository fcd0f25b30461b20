//! Times a loaded model's steps, and counts their work.

use tensorweld_codegen::{Ceilings, ComputeType, Observation, Step, ThreadUsage, Work};
use tensorweld_graph::{Cost, DType, Graph, Rows, Workload};

use super::{DeviceCeilings, Profile, ProfileOptions, StepProfile, VERSION, kinds};
use crate::engine::{Engine, Feed, Logits, Sequence, Watched};
use crate::sampling::Drawer;
use crate::scheduler::Scheduler;
use crate::{Error, Model, Result, StepShape};

const USUAL_SECONDS: f64 = 2.0;
const MAX_REPEATS: usize = 200;

impl Model {
    /// Times one step on random tokens, and measures the devices' ceilings. Replies wait meanwhile.
    ///
    /// The CPU's steps are timed as they run. A GPU's are timed apart, each kernel on all of its layers back to back,
    /// since waiting for every launch would take longer than most of them do.
    pub fn profile(&self, options: &ProfileOptions) -> Result<Profile> {
        let (Scheduler { engine, cache, .. }, depth) = (&mut *self.worker.lock(), options.depth);
        let batch = engine.batch().min(engine.context.saturating_sub(depth)).max(1);
        let tokens = options.tokens.unwrap_or(if options.shape == StepShape::Decode { 1 } else { batch });
        if !(1..=engine.batch()).contains(&tokens) || options.repeats == Some(0) {
            let most = engine.batch();
            return Err(Error::InvalidOption(format!(
                "a profile needs a step of 1 to {most} tokens, and at least one repeat"
            )));
        }
        engine.check_fits(depth.saturating_add(tokens))?;
        let (drawer, mut sequence) = (Drawer::new(self.file.sampling()?, 0, Vec::new())?, Sequence::default());
        cache.reserve(engine, &mut sequence, depth + tokens)?;
        let runs = run(engine, &mut sequence, &drawer, tokens, options);
        engine.close(sequence);
        let ((runs, timed), ceilings) = (runs?, engine.ceilings()?);

        let (layout, graph) = (&self.layout, self.layout.graph());
        let mean = |seconds: &dyn Fn(&Watched) -> f64| runs.iter().map(seconds).sum::<f64>() / runs.len() as f64;
        // On average, a row attends to half of its own step.
        let work =
            Workload::new(tokens as u64, layout.cache.bits().div_ceil(8) as u64, (depth + tokens.div_ceil(2)) as u64);
        let mut steps = Vec::from_iter(layout.steps().map(|(device, at, step)| {
            let of = |run: &Watched| run.seen[device].seconds.get(&at).copied();
            let seconds = mean(&|run| of(run).or(of(&timed)).unwrap_or(0.0));
            let sharing = |run: &Watched| run.seen[device].sharing.get(&at).copied();
            let serial_seconds = mean(&|run| sharing(run).zip(of(run)).map_or(0.0, |(it, all)| all - it.seconds));
            let ThreadUsage { barriers, pieces, .. } = sharing(&timed).unwrap_or_default();
            let counted = count(graph, step, work, ceilings[device], timed.seen[device].multipliers.get(&at).copied());
            StepProfile { device, seconds, barriers: barriers as u64, serial_seconds, pieces, ..counted }
        }));
        let (name, seconds) = ("sample".to_owned(), mean(&|run| run.sampling_seconds));
        steps.push(StepProfile {
            op: name.clone(),
            name,
            device: layout.head,
            count: 1,
            seconds,
            serial_seconds: if timed.seen[layout.head].sharing.is_empty() { 0.0 } else { seconds },
            ..StepProfile::default()
        });

        let named =
            |((device, _), Ceilings { bandwidth, int8, half, float, launch }): (&(String, _), _)| DeviceCeilings {
                device: device.clone(),
                bytes_per_second: bandwidth,
                int8_per_second: int8,
                half_per_second: half,
                float_per_second: float,
                launch_seconds: launch,
            };
        let (ceilings, wall_seconds) =
            (layout.parts.iter().zip(ceilings).map(named).collect(), mean(&|run| run.seconds));
        Ok(Profile {
            version: VERSION,
            model: self.file.name(),
            tokens,
            depth,
            wall_seconds,
            ceilings,
            kinds: kinds(&steps),
            steps,
        })
    }
}

/// The quicker half of the runs after the first, and one in which a GPU timed its kernels.
fn run(
    engine: &mut Engine,
    sequence: &mut Sequence,
    drawer: &Drawer,
    tokens: usize,
    options: &ProfileOptions,
) -> Result<(Vec<Watched>, Watched)> {
    let (mut random, vocabulary) = (fastrand::Rng::with_seed(0), engine.vocabulary as u32);
    let mut text = |length: usize| Vec::from_iter((0..length).map(|_| random.u32(..vocabulary)));
    let earlier = text(options.depth);
    earlier.chunks(engine.batch()).try_for_each(|chunk| engine.extend(sequence, chunk, None).map(drop))?;
    // Recurrent state is not taken back between runs. That changes the results, but not the work.
    let mut once = |is_timed| {
        sequence.assume(&earlier, 0);
        let feed = Feed { sequence, tokens: &text(tokens), logits: Logits::Last };
        engine.watch(feed, &[drawer.draw()], &Observation { is_timed, ..Observation::default() })
    };
    let first = once(false)?.seconds;
    let repeats = options.repeats.unwrap_or(((USUAL_SECONDS / first) as usize).clamp(2, MAX_REPEATS));
    // Timing kernels spoils the state, so it comes last. The step before it still counts.
    let mut runs = (1..=repeats).map(|nth| once(nth == repeats)).collect::<Result<Vec<_>>>()?;
    let timed = runs[repeats - 1].clone();
    runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    runs.truncate(repeats.div_ceil(2));
    Ok((runs, timed))
}

/// All that can be said of a step without running it. Unless its device names a `multiplier`, that is the type it reads.
fn count(
    graph: &Graph,
    step: &Step,
    work: Workload,
    ceilings: Ceilings,
    multiplier: Option<ComputeType>,
) -> StepProfile {
    let Cost { macs, bytes } = step.nodes.iter().map(|&id| graph.cost(id, work, 1)).sum();
    let rows = if step.rows == Rows::Outputs { 1 } else { work.rows };
    let shared = step.reads.iter().map(|&id| graph[id].ty).filter(|ty| ty.rows == Rows::Shared);
    let (gains, elements) = match &step.work {
        Work::Anchor(_) => (0, 0),
        Work::Rows(program) => {
            (shared.map(|ty| 4 * ty.width()).sum(), program.instructions.iter().map(|it| it.ty.width()).sum())
        }
        _ => (shared.map(|ty| 4 * ty.width()).sum(), 0),
    };
    let has_state = step.nodes.iter().any(|&id| graph.state_of(id).is_some());
    let (bytes, operations) = (bytes + gains as u64, macs + rows * elements as u64);
    let is_int8 = step.reads.iter().any(|&id| matches!(graph[id].ty.dtype, DType::Int8 { .. }));
    let peak = ceilings.rate(multiplier.unwrap_or(if is_int8 { ComputeType::Byte } else { ComputeType::Float }));
    StepProfile {
        name: step.name.clone(),
        op: step.op(graph).into(),
        count: 1,
        bytes,
        weight_bytes: if has_state { 0 } else { bytes },
        operations,
        ideal_seconds: (bytes as f64 / ceilings.bandwidth).max(operations as f64 / peak),
        ..StepProfile::default()
    }
}
