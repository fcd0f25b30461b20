//! What the ranks settle before any of them reads a weight: that they belong together, and who gets what.

use serde::{Deserialize, Serialize};
use tensorweld_codegen::Link;
use tensorweld_driver::Api;
use tensorweld_formats::Checkpoint;

use super::sharding::{LocalRank, Sharding};
use super::{ModelSpec, Settings};
use crate::device::{Machine, ResolvedDevice};
use crate::distributed::Communicator;
use crate::kv_cache::{build_digest, content_digest};
use crate::{Device, Error, LoadOptions, Result, SplitMode};

/// The options that rank 0 decides for all. The others, such as devices and paths, are each rank's own.
#[derive(Serialize, Deserialize)]
struct CommonOptions {
    split_mode: String,
    split: Vec<f64>,
    context: Option<usize>,
    batch: Option<usize>,
    parallel: Option<usize>,
    kv_dtype: String,
    activations: String,
    no_drafts: bool,
    no_images: bool,
    image_tokens: Option<usize>,
    /// How many of the adapters act on every request. Requests choose among the others.
    constant_adapters: usize,
}

impl CommonOptions {
    fn of(options: &LoadOptions) -> Self {
        Self {
            split_mode: options.split_mode.to_string(),
            split: options.split.clone(),
            context: options.context,
            batch: options.batch,
            parallel: options.parallel,
            kv_dtype: options.kv_dtype.to_string(),
            activations: options.activations.to_string(),
            no_drafts: options.no_drafts,
            no_images: options.no_images,
            image_tokens: options.image_tokens,
            constant_adapters: options.lora.len(),
        }
    }

    fn over(self, own: &LoadOptions) -> Result<LoadOptions> {
        let Self { split, context, batch, parallel, no_drafts, no_images, image_tokens, .. } = self;
        let mut lora = [&own.lora[..], &own.adapters].concat();
        let adapters = lora.split_off(self.constant_adapters.min(lora.len()));
        Ok(LoadOptions {
            split_mode: self.split_mode.parse()?,
            kv_dtype: self.kv_dtype.parse()?,
            activations: self.activations.parse()?,
            split,
            context,
            batch,
            parallel,
            no_drafts,
            no_images,
            image_tokens,
            lora,
            adapters,
            ..own.clone()
        })
    }
}

/// What a rank says of itself.
#[derive(Serialize, Deserialize)]
struct Hello {
    /// The hash of its model's tensors and graph, unless all ranks are of one process.
    model: Option<[u8; 32]>,
    /// What decides the bits that its first device computes.
    hardware: String,
    is_cuda: bool,
    /// The bytes that its devices have for weights.
    memory: Option<u64>,
}

/// One rank's part of a model, with all that it needs to plan and load that as if it were the whole.
pub(super) struct Shard {
    pub spec: ModelSpec,
    pub options: LoadOptions,
    pub machine: Machine,
    pub sharding: Sharding,
    /// Whether every rank has a part of every layer on an NVIDIA card, so that NCCL can carry their messages.
    pub suits_nccl: bool,
}

impl Shard {
    /// Every rank calls this at once. Rank 0 alone judges and decides, so that a mismatch gives one error.
    pub fn agree(communicator: &Communicator, checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        let rank = communicator.rank();
        let has_processes = options.cluster.is_some();
        // Nothing else that another build sends can be read.
        let builds = communicator.all_gather(has_processes.then(build_digest)).map_err(Error::from_backend)?;
        if let Some(other) = odd_one_out(&builds).filter(|_| rank == 0) {
            return Err(Error::InvalidOption(format!(
                "rank {other} runs another build than rank 0; give every machine one binary"
            )));
        }
        let own = (sysinfo::System::host_name(), CommonOptions::of(options));
        let mut all = communicator.all_gather(own).map_err(Error::from_backend)?;
        let neighbours = Vec::from_iter((0..all.len()).filter(|&other| all[other].0 == all[rank].0));
        let local = LocalRank { index: neighbours.partition_point(|&other| other < rank), count: neighbours.len() };
        let common = all.swap_remove(0).1.over(options)?;

        let machine = local.own_machine();
        let mut options = local.own_options(&common, &machine)?;
        let mut spec = ModelSpec::new(checkpoint, &options)?;
        let device = ResolvedDevice::new(options.devices.first().copied().unwrap_or(Device::Auto), &machine);
        if let ResolvedDevice::TypicalGpu { why_unusable, .. } = device {
            return Err(Error::Device(why_unusable));
        }
        let hello = Hello {
            model: has_processes.then(|| model_digest(&spec)),
            hardware: hardware(&device, spec.settings(&options)?),
            is_cuda: matches!(&device, ResolvedDevice::Gpu(gpu) if gpu.api == Api::Cuda),
            memory: memory_for_weights(&options, &machine),
        };
        let hellos = communicator.all_gather(hello).map_err(Error::from_backend)?;
        let sharding = if rank == 0 {
            check_alike(&hellos, common.split_mode)?;
            let sharding = Sharding::new(&spec, &common, &Vec::from_iter(hellos.iter().map(|hello| hello.memory)))?;
            communicator.broadcast(&sharding).map(|()| sharding)
        } else {
            communicator.receive_value(0)
        };
        let sharding = sharding.map_err(Error::from_backend)?;
        sharding.apply(&mut spec, &mut options, rank)?;
        let suits_nccl = common.split_mode == SplitMode::Tensor && hellos.iter().all(|hello| hello.is_cuda);
        Ok(Self { spec, options, machine, sharding, suits_nccl })
    }
}

/// The first rank whose value is not rank 0's.
fn odd_one_out<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Option<usize> {
    let mut values = values.into_iter();
    let first = values.next()?;
    values.position(|value| value != first).map(|index| index + 1)
}

fn check_alike(hellos: &[Hello], mode: SplitMode) -> Result<()> {
    if let Some(rank) = odd_one_out(hellos.iter().map(|hello| hello.model)) {
        return Err(Error::InvalidOption(format!(
            "rank {rank} has another model than rank 0; give every rank the same model, drafter, projector and adapters"
        )));
    }
    // Each rank routes every token itself, and ranks that differ in the last bit could choose different experts.
    match odd_one_out(hellos.iter().map(|hello| &hello.hardware)).filter(|_| mode == SplitMode::Tensor) {
        Some(rank) => Err(Error::InvalidOption(format!(
            "--split-mode tensor needs the same arithmetic on every rank, but rank 0 has {} and rank {rank} has {}; \
             split by layers, or give CPUs one --instruction-set",
            hellos[0].hardware, hellos[rank].hardware
        ))),
        None => Ok(()),
    }
}

fn model_digest(spec: &ModelSpec) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&content_digest(&spec.checkpoint));
    serde_json::to_writer(&mut hasher, &spec.model.graph).expect("a graph has only string keys");
    hasher.finalize().into()
}

fn hardware(device: &ResolvedDevice, settings: Settings) -> String {
    match device {
        ResolvedDevice::Gpu(gpu) => format!("{} ({}, {})", gpu.name, gpu.interface, gpu.compiler()),
        _ => format!("a CPU with {}", settings.cpu.arithmetic()),
    }
}

/// The memory by which layers are dealt out: that of the rank's GPUs, and the system's if weights may lie there.
fn memory_for_weights(options: &LoadOptions, machine: &Machine) -> Option<u64> {
    let host = machine.memory.map(|memory| memory.total);
    let limits = options.memory_limits.iter().cycle().copied().map(Some).chain(std::iter::repeat(None));
    let of_device = |(&device, limit): (&Device, Option<u64>)| match ResolvedDevice::new(device, machine) {
        ResolvedDevice::Gpu(gpu) => limit.or(gpu.total_bytes),
        _ => limit.or(host),
    };
    let named: Option<u64> = options.devices.iter().zip(limits).map(of_device).sum();
    let has_host_experts = options.cpu_experts > 0 && !options.devices.contains(&Device::Cpu);
    named.filter(|&bytes| bytes > 0).or(host).map(|bytes| bytes + host.filter(|_| has_host_experts).unwrap_or(0))
}
