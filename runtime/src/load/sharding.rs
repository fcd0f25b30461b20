//! Decides what each rank runs on, and which part of the model it gets.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tensorweld_codegen::{fuse, rank_of_stage, shard_layers, shard_tensors};
use tensorweld_driver::{AdapterKind, Api};

use super::ModelSpec;
use crate::device::{Machine, default_threads};
use crate::distributed::{DeviceMemory, split_by_memory, split_by_shares};
use crate::{Device, Error, LoadOptions, Result, SplitMode};

/// A rank's place among those that share its machine.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LocalRank {
    pub index: usize,
    pub count: usize,
}

impl LocalRank {
    /// The options with only this rank's devices, memory limits and default threads.
    pub fn own_options(self, options: &LoadOptions, machine: &Machine) -> Result<LoadOptions> {
        let Self { index, count } = self;
        let takes_one_device = count > 1 || options.split_mode == SplitMode::Tensor;
        let mut own = LoadOptions { split: Vec::new(), cluster: None, ..options.clone() };
        if options.devices.contains(&Device::Reference) {
            return Err(Error::InvalidOption("the reference device cannot be one of several ranks".to_owned()));
        }
        if takes_one_device {
            let device = match options.devices[..] {
                [] | [Device::Auto] => {
                    let cards = cards(machine);
                    if cards.len() >= count { cards[index] } else { Device::Cpu }
                }
                _ => self.pick("--device", &options.devices)?,
            };
            own.devices = vec![device];
            own.memory_limits = match options.memory_limits[..] {
                [] => Vec::new(),
                // One more size is the host's, for offloaded experts.
                [ref sizes @ .., host] if sizes.len() == count => vec![sizes[index], host / count as u64],
                _ => vec![self.pick("--memory-limit", &options.memory_limits)?],
            };
        }
        own.threads = options.threads.or(Some((default_threads() / count).max(1)));
        Ok(own)
    }

    /// This rank's entry of a list that has one for each of the machine's ranks, or one for all.
    fn pick<T: Copy>(self, flag: &str, list: &[T]) -> Result<T> {
        match *list {
            [only] => Ok(only),
            _ if list.len() == self.count => Ok(list[self.index]),
            _ => Err(Error::InvalidOption(format!(
                "{flag} has {} entries, but this machine has {} of the ranks; give one for each, or one for all",
                list.len(),
                self.count
            ))),
        }
    }

    /// This machine, with the rank's share of its memory.
    pub fn own_machine(self) -> Machine {
        let mut machine = Machine::this();
        if let Some(memory) = &mut machine.memory {
            memory.total /= self.count as u64;
            memory.free /= self.count as u64;
        }
        machine
    }
}

/// The real GPUs of the best API that has any, for ranks that were given no device.
fn cards(machine: &Machine) -> Vec<Device> {
    let of_api = |api| {
        let adapters = machine.adapters(api).unwrap_or_default().iter();
        let usable = adapters.filter(|gpu| gpu.unusable.is_none() && gpu.kind != AdapterKind::Software);
        let best_kind = usable.clone().next()?.kind;
        Some(usable.filter(|gpu| gpu.kind == best_kind).map(Device::of).collect())
    };
    of_api(Api::Cuda).or_else(|| of_api(Api::Wgpu).filter(|_| !machine.restricts_cuda)).unwrap_or_default()
}

/// The number of ranks that the options ask of one machine. Only tensor parallelism needs more than one.
pub(crate) fn ranks_on_one_machine(options: &LoadOptions, machine: &Machine) -> usize {
    match options.devices[..] {
        _ if options.split_mode == SplitMode::Layer => 1,
        [] | [Device::Auto] => cards(machine).len().max(1),
        _ => options.devices.len(),
    }
}

/// How a model is dealt out to the ranks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Sharding {
    /// Each rank's share of every layer.
    Tensors(Vec<f64>),
    /// Consecutive layers for ranks 1 and up, and then for rank 0. The head counts as one more layer.
    Layers(Vec<Range<usize>>),
}

impl Sharding {
    /// `memory` has the bytes that each rank has for weights, as far as those are known.
    pub fn new(spec: &ModelSpec, options: &LoadOptions, memory: &[Option<u64>]) -> Result<Self> {
        let ranks = memory.len();
        let refuse = |what: String| Err(Error::InvalidOption(what));
        let shares = &options.split;
        if ![0, ranks].contains(&shares.len()) {
            return refuse(format!("--split has {} shares, for {ranks} ranks; give one for each", shares.len()));
        }
        if options.split_mode == SplitMode::Tensor {
            if shares.iter().any(|&share| share <= 0.0) || !shares.iter().sum::<f64>().is_finite() {
                return refuse("--split needs finite numbers above zero, when tensors are split".to_owned());
            }
            return Ok(Self::Tensors(if shares.is_empty() { vec![1.0; ranks] } else { shares.clone() }));
        }

        let layers = spec.fused()?.layer_bytes(|_, _| 0);
        let ranks_by_stage = (0..ranks).map(|stage| rank_of_stage(stage, ranks));
        if ranks > layers.len() {
            return refuse(format!("{ranks} ranks are too many for a model of {} layers and a head", layers.len() - 1));
        } else if !shares.is_empty() {
            let shares = Vec::from_iter(ranks_by_stage.map(|rank| shares[rank]));
            return split_by_shares(layers.len() - 1, &shares, ranks).map(Self::Layers);
        }
        let smallest = memory.iter().flatten().copied().min().unwrap_or(1);
        let of_rank =
            |rank: usize| DeviceMemory { bytes: memory[rank].unwrap_or(smallest).max(1) as f64, can_overflow: false };
        let sizes = Vec::from_iter(layers.iter().map(|layer| layer.experts as f64 + layer.rest as f64));
        Ok(Self::Layers(split_by_memory(&sizes, &Vec::from_iter(ranks_by_stage.map(of_rank)))))
    }

    /// Leaves a spec with only one rank's part of the model. The vision tower and a draft model stay on rank 0.
    pub fn apply(&self, spec: &mut ModelSpec, options: &mut LoadOptions, rank: usize) -> Result<()> {
        let whole = spec.passes.shared(&spec.model.graph, &spec.checkpoint)?;
        let graph = match self {
            Self::Tensors(shares) => shard_tensors(&whole, shares, rank),
            Self::Layers(stages) => shard_layers(&fuse(whole), stages, rank),
        };
        spec.shard = Some(graph.map_err(Error::from_backend)?);
        if rank != 0 {
            if spec.model.sees_whole_images() {
                options.batch = Some(spec.settings(options)?.batch);
            }
            spec.projector = None;
            spec.draft_model = None;
        }
        Ok(())
    }

    /// A rank's layers, where the head counts as one more, or `None` if it has a part of each.
    pub fn layers(&self, rank: usize) -> Option<Range<usize>> {
        let Self::Layers(stages) = self else { return None };
        (0..stages.len()).find(|&stage| rank_of_stage(stage, stages.len()) == rank).map(|stage| stages[stage].clone())
    }

    /// What a rank computes, such as `layers 0 to 38`.
    pub fn describe(&self, rank: usize) -> String {
        if let Self::Tensors(shares) = self {
            return format!("{:.0}% of every layer", 100.0 * shares[rank] / shares.iter().sum::<f64>());
        }
        let Range { start, end } = self.layers(rank).expect("every rank has a stage");
        match (rank, end - start) {
            (0, 1) => "the head".to_owned(),
            (0, 2) => format!("layer {start} and the head"),
            (0, _) => format!("layers {start} to {} and the head", end - 2),
            (_, 1) => format!("layer {start}"),
            _ => format!("layers {start} to {}", end - 1),
        }
    }
}
