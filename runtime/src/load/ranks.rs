//! Loads a sharded model: rank 0 gives the orders, and the other ranks follow them.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use serde::{Deserialize, Serialize};
use tensorweld_codegen::{Bucket, Executor, Link, LoadSettings, Message, RankSettings};
use tensorweld_formats::Checkpoint;
use tensorweld_graph::{EntryId, PAGE_TOKENS};

use super::Placement;
use super::batch_invariance::{Mismatch, narrow_all};
use super::executor::{KernelChoices, load_executor};
use super::handshake::Shard;
use super::sharding::ranks_on_one_machine;
use crate::device::Machine;
use crate::distributed::{Communicator, Leader, obey};
use crate::scheduler::GRAMMAR_STACK_BYTES;
use crate::units::bytes;
use crate::{Error, LoadOptions, Result};

/// What a rank reports once it has loaded its part.
#[derive(Serialize, Deserialize)]
struct Ready {
    label: String,
    notes: Vec<String>,
    /// All that decides the bits and the layout of its state.
    arithmetic: String,
    weight_bytes: u64,
    limit: Bucket,
    context: usize,
    parallel: usize,
    slots: usize,
    pages: usize,
}

/// Rank 0's hold on the other ranks.
pub(super) struct Ranks {
    communicator: Arc<Communicator>,
    /// The other ranks, if they are threads of this process. Dropping this ends them.
    threads: Vec<JoinHandle<()>>,
}

impl Ranks {
    /// Takes the ranks of the options' cluster, or starts them as threads. `None` if the model has one rank.
    pub fn start(checkpoint: &Checkpoint, options: &LoadOptions, machine: &Machine) -> Result<Option<Arc<Self>>> {
        if options.machines.is_some() {
            return Err(Error::InvalidOption(
                "a number of machines only describes; start them with mpiexec".to_owned(),
            ));
        }
        if let Some(cluster) = &options.cluster {
            return Ok(Some(Arc::new(Self { communicator: cluster.take()?, threads: Vec::new() })));
        }
        let mut communicators = Communicator::for_threads(ranks_on_one_machine(options, machine));
        let mut ranks = Self { communicator: communicators.remove(0), threads: Vec::new() };
        for communicator in communicators {
            let thread = Builder::new().name(format!("tensorweld-rank-{}", communicator.rank()));
            let checkpoint = checkpoint.clone();
            let options = options.clone();
            // Rank 0 hears of any failure.
            let work = move || _ = follow(&communicator, &checkpoint, &options);
            let thread = thread.stack_size(GRAMMAR_STACK_BYTES).spawn(work);
            ranks.threads.push(thread.map_err(|why| Error::Resources(format!("cannot start a rank's thread: {why}")))?);
        }
        Ok((!ranks.threads.is_empty()).then(|| Arc::new(ranks)))
    }

    pub fn agree(&self, checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Shard> {
        Shard::agree(&self.communicator, checkpoint, options)
    }

    /// Has every rank load its part, without the kernels that `mismatches` rule out. Rank 0's placement is cut to what
    /// all of them have room for. Returns the executor of all ranks, and their devices in words.
    pub fn load(
        self: &Arc<Self>,
        shard: &Shard,
        placement: &mut Placement,
        mismatches: &[Mismatch],
        load: LoadSettings<'_>,
    ) -> Result<(Box<dyn Executor>, KernelChoices, String)> {
        self.communicator.broadcast(&mismatches).map_err(Error::from_backend)?;
        let (own, mut kernels, all) = load_own_part(&self.communicator, shard, placement, load)?;
        let mut limit = all[0].limit;
        for (rank, ready) in all.iter().enumerate() {
            let weights = bytes(ready.weight_bytes);
            tracing::info!(
                "rank {rank}, on {}, has {}: {weights} of weights",
                ready.label,
                shard.sharding.describe(rank)
            );
            ready.notes.iter().for_each(|note| tracing::info!("rank {rank}: {note}"));
            limit = Bucket {
                tokens: limit.tokens.min(ready.limit.tokens),
                outputs: limit.outputs.min(ready.limit.outputs),
            };
            placement.settings.context = placement.settings.context.min(ready.context);
            placement.parallel = placement.parallel.min(ready.parallel);
            placement.capacity.slots = placement.capacity.slots.min(ready.slots);
            placement.capacity.pages = placement.capacity.pages.min(ready.pages);
            kernels.descriptions.push(ready.arithmetic.clone());
        }
        kernels.descriptions.push(format!("{:?}", shard.sharding));
        // A snapshot in rank 0's memory has the state of all ranks.
        placement.cache_limits.host_slots /= all.len();
        let label = Vec::from_iter(all.iter().map(|ready| ready.label.as_str())).join(" + ");
        let depth = if only_ends_passes(placement) { all.len() } else { 1 };
        let leader = Leader::new(own, self.communicator.clone(), limit, depth, self.clone());
        Ok((Box::new(leader.map_err(Error::from_backend)?), kernels, label))
    }

    /// Ends the job because rank 0 cannot load the model.
    pub fn abort(&self, cause: &Error) {
        self.communicator.abort(cause);
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        if !self.threads.is_empty() {
            self.communicator.finish();
        }
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

/// Whether rank 0, which has this placement, only ends the model's passes that other ranks began, and runs any drafter
/// alone. That is so when the layers are split, unless later ones or the drafter read an earlier rank's KV cache.
fn only_ends_passes(placement: &Placement) -> bool {
    placement.assignments.iter().all(|assignment| {
        let graph = &*assignment.fused.graph;
        assignment.fused.steps.iter().all(|step| match Message::of(graph, step) {
            Some(Message::Send(..)) => false,
            Some(Message::Receive(..)) => step.entry(graph) == EntryId::MAIN,
            None => true,
        })
    })
}

/// Loads a rank's part, and waits for every rank's report.
fn load_own_part(
    communicator: &Arc<Communicator>,
    shard: &Shard,
    placement: &mut Placement,
    load: LoadSettings<'_>,
) -> Result<(Box<dyn Executor>, KernelChoices, Vec<Ready>)> {
    let link: Arc<dyn Link> = communicator.clone();
    let rank = Some(RankSettings { link: &link, suits_nccl: shard.suits_nccl });
    let (executor, kernels) = load_executor(&shard.spec, placement, LoadSettings { rank, ..load })?;
    let batch = placement.settings.batch;
    let pages = placement.capacity.pages.min(executor.max_pages());
    let ready = Ready {
        label: placement.label(),
        notes: placement.notes(),
        arithmetic: format!("{}; {}; batches of {batch}", placement.arithmetic(), kernels.descriptions.join("; ")),
        weight_bytes: placement.devices().map(|assignment| assignment.memory.weights as u64).sum(),
        limit: executor.limit().unwrap_or(Bucket { tokens: batch, outputs: batch }),
        context: placement.settings.context.min(pages.saturating_mul(PAGE_TOKENS)),
        parallel: placement.parallel,
        slots: placement.capacity.slots,
        pages,
    };
    let all = communicator.all_gather(ready).map_err(Error::from_backend)?;
    Ok((executor, kernels, all))
}

/// The whole life of a rank other than 0. It ends when rank 0 ends the job, and its own failure ends the job too.
pub(crate) fn follow(communicator: &Arc<Communicator>, checkpoint: &Checkpoint, options: &LoadOptions) -> Result<()> {
    let serve = || -> Result<()> {
        let shard = Shard::agree(communicator, checkpoint, options)?;
        // Rank 0 loads the model again if it finds that the bits depend on the batch size.
        loop {
            let mismatches: Vec<Mismatch> = communicator.receive_value(0).map_err(Error::from_backend)?;
            let mut placement = Placement::for_loading(&shard.spec, &shard.options, &shard.machine)?;
            mismatches.into_iter().try_for_each(|mismatch| narrow_all(&mut placement, mismatch))?;
            let capacity = placement.capacity;
            let unless_ended = &|_, _| communicator.check_open().map_or(ControlFlow::Break(()), ControlFlow::Continue);
            let load = LoadSettings {
                max_slots: capacity.slots,
                max_pages: capacity.pages,
                on_kernels: unless_ended,
                on_weights: unless_ended,
                rank: None,
            };
            let (mut executor, ..) = load_own_part(communicator, &shard, &mut placement, load)?;
            obey(communicator, &mut *executor).map_err(Error::from_backend)?;
        }
    };
    match catch_unwind(AssertUnwindSafe(serve)).unwrap_or_else(|_| Err(Error::thread_failed())) {
        _ if communicator.has_finished() => Ok(()),
        Err(Error::Cancelled) => communicator.check_open().map_err(Error::from_backend),
        outcome => outcome.inspect_err(|cause| communicator.abort(cause)),
    }
}
