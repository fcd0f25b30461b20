//! Predicts the bytes that a placed model moves, and its speed, from its fused steps and from assumed hardware.
//!
//! A step takes as long as its bytes or its arithmetic need, whichever is longer, and a transfer takes a latency and its
//! bytes. Nothing is measured, so the figures compare placements, and promise no speed.

use std::fmt;
use std::ops::{Add, Range};

use serde::Serialize;
use tensorweld_codegen::offload::{Offload, OffloadedStep};
use tensorweld_codegen::{Bucket, Message, Step, Work};
use tensorweld_driver::AdapterKind;
use tensorweld_graph::{Cost, EntryId, NodeId, Rows, Workload};

use crate::SplitMode;
use crate::device::ResolvedDevice;
use crate::distributed::DeviceAssignment;
use crate::load::{Placement, offloaded_bytes};
use crate::units::{bytes, count};

/// The tokens that each token is taken to attend to.
const CONTEXT: usize = 1024;
const CARD: Processor = Processor { bandwidth: 1400e9, macs: 100e12, offloaded_macs: 25e12, step_seconds: 4e-6 };
const INTEGRATED_GPU: Processor = Processor { bandwidth: 200e9, macs: 4e12, offloaded_macs: 2e12, step_seconds: 10e-6 };
/// One of the CPU's threads. Their bandwidths add up to no more than [`HOST_BANDWIDTH`].
const CPU_THREAD: Processor = Processor { bandwidth: 6e9, macs: 60e9, offloaded_macs: 60e9, step_seconds: 2e-6 };
const HOST_BANDWIDTH: f64 = 80e9;
/// The bytes in a second that are read of experts that stay in the file.
const DISK_BANDWIDTH: f64 = 3e9;
const PCIE: Link = Link { bandwidth: 25e9, latency: 15e-6 };
const NETWORK: Link = Link { bandwidth: 1.25e9, latency: 50e-6 };

/// The rates that a device sustains, each in a second.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Processor {
    /// The bytes that it reads of its memory.
    bandwidth: f64,
    /// Its multiply-accumulates.
    macs: f64,
    /// Its multiply-accumulates with offloaded experts, which use no tensor cores.
    offloaded_macs: f64,
    /// The seconds that any step takes besides.
    step_seconds: f64,
}

#[derive(Debug, Clone, Copy)]
struct Link {
    bandwidth: f64,
    latency: f64,
}

/// A prediction of a model's traffic and speed, for one sequence and without drafts. None of it is measured.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// For a prompt of many full batches.
    pub prefill: PhasePrediction,
    /// For one token at a time.
    pub decode: PhasePrediction,
    /// The hardware and the workload that it rests on, in words.
    pub assumptions: Vec<String>,
}

/// What is predicted of prefill or of decode.
#[derive(Debug, Clone, Copy, Serialize)]
#[non_exhaustive]
pub struct PhasePrediction {
    /// The tokens of a forward pass.
    pub batch: usize,
    /// The tokens in a second.
    pub tok_s: f64,
    /// The bytes of weights and state that all GPUs read of their own memory, for each token.
    pub gpu_bytes_per_token: u64,
    /// The bytes of weights and state that are read of system memory, for each token.
    pub host_bytes_per_token: u64,
    /// The bytes that pass between the devices of a machine, for each token.
    pub link_bytes_per_token: u64,
    /// The bytes that pass between machines, for each token.
    pub network_bytes_per_token: u64,
}

/// What some work in one forward pass takes.
#[derive(Debug, Clone, Copy, Default)]
struct Usage {
    seconds: f64,
    gpu_bytes: f64,
    host_bytes: f64,
    link_bytes: f64,
    network_bytes: f64,
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            seconds: self.seconds + other.seconds,
            gpu_bytes: self.gpu_bytes + other.gpu_bytes,
            host_bytes: self.host_bytes + other.host_bytes,
            link_bytes: self.link_bytes + other.link_bytes,
            network_bytes: self.network_bytes + other.network_bytes,
        }
    }
}

fn total(parts: impl IntoIterator<Item = Usage>) -> Usage {
    parts.into_iter().fold(Usage::default(), Add::add)
}

impl Prediction {
    /// Predicts for the placement of each rank. The ranks are spread evenly over `machines`, in their order.
    pub(super) fn new(ranks: &[Placement], split_mode: SplitMode, machines: usize) -> Self {
        let phase = |batch: usize| {
            let of_rank = |(rank, placement): (usize, &Placement)| {
                let per_machine = ranks.len() / machines;
                let neighbours = rank / per_machine * per_machine..(rank / per_machine + 1) * per_machine;
                let of_device =
                    |device| DevicePass { placement, device, batch, neighbours: neighbours.clone() }.usage();
                Vec::from_iter(placement.assignments.iter().map(of_device))
            };
            PhasePrediction::new(&Vec::from_iter(ranks.iter().enumerate().map(of_rank)), split_mode, batch)
        };
        let batch = ranks.iter().map(|placement| placement.settings.batch).fold(usize::MAX, usize::min);
        Self { prefill: phase(batch), decode: phase(1), assumptions: assumptions(ranks, machines) }
    }
}

impl PhasePrediction {
    /// `ranks` has the usage of each device of each rank.
    fn new(ranks: &[Vec<Usage>], split_mode: SplitMode, batch: usize) -> Self {
        let devices = || ranks.iter().flatten().copied();
        let all = total(devices());
        let seconds = match split_mode {
            SplitMode::Tensor => ranks.iter().map(|devices| total(devices.iter().copied()).seconds).fold(0.0, f64::max),
            // The chunks of a prompt follow each other through the devices, so the slowest sets the pace.
            SplitMode::Layer if batch > 1 => devices().map(|device| device.seconds).fold(0.0, f64::max),
            SplitMode::Layer => all.seconds,
        };
        let per_token = |bytes: f64| (bytes / batch as f64).round() as u64;
        Self {
            batch,
            tok_s: batch as f64 / seconds,
            gpu_bytes_per_token: per_token(all.gpu_bytes),
            host_bytes_per_token: per_token(all.host_bytes),
            link_bytes_per_token: per_token(all.link_bytes),
            network_bytes_per_token: per_token(all.network_bytes),
        }
    }
}

impl fmt::Display for PhasePrediction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let traffic = [
            (self.gpu_bytes_per_token, "of GPU memory"),
            (self.host_bytes_per_token, "of system memory"),
            (self.link_bytes_per_token, "between devices"),
            (self.network_bytes_per_token, "between machines"),
        ];
        let traffic =
            traffic.iter().filter(|(size, _)| *size > 0).map(|&(size, what)| format!("{} {what}", bytes(size)));
        let decimals = if self.tok_s < 100.0 { 1 } else { 0 };
        let batches = if self.batch > 1 { format!(" in batches of {}", self.batch) } else { String::new() };
        write!(f, "{:.decimals$} tok/s{batches}; a token moves {}", self.tok_s, Vec::from_iter(traffic).join(", "))
    }
}

/// One device's part of a forward pass of `batch` tokens, which gives one row of logits.
struct DevicePass<'a> {
    placement: &'a Placement,
    device: &'a DeviceAssignment,
    batch: usize,
    /// The ranks on the device's machine.
    neighbours: Range<usize>,
}

impl DevicePass<'_> {
    fn usage(&self) -> Usage {
        let steps = self.device.fused.steps.iter().filter(|step| self.runs(step) && !step.is_offloaded());
        let own = total(steps.map(|step| self.transfer(step).unwrap_or_else(|| self.computation(step))));
        let Some(offload) = &self.device.offload else { return own };
        let offloaded = || offload.host.steps().iter().filter(|step| self.runs(&self.device.fused.steps[step.index]));
        let cached = cached_share(offload);
        let beside_cpu = own + total(offloaded().map(|step| self.beside_cpu(step, cached)));
        if offload.stream_bytes == 0 || self.batch <= Bucket::SMALL_BATCH {
            return beside_cpu;
        }
        // The copies run behind all of the device's work.
        let mut streamed = own + total(offloaded().map(|step| self.streamed(step, cached)));
        let copied = streamed.host_bytes;
        streamed.seconds = streamed.seconds.max(copied / PCIE.bandwidth + self.disk_seconds(copied));
        if offload.always_streams || streamed.seconds < beside_cpu.seconds { streamed } else { beside_cpu }
    }

    fn runs(&self, step: &Step) -> bool {
        step.entry(&self.device.fused.graph) == EntryId::MAIN
    }

    fn cost(&self, step: &Step) -> Cost {
        let settings = self.placement.settings;
        let element_bytes = settings.kv_cache.bits().div_ceil(8) as u64;
        let work = Workload::new(self.batch as u64, element_bytes, CONTEXT.min(settings.context) as u64);
        step.nodes.iter().map(|&id| self.device.fused.graph.cost(id, work, 1)).sum()
    }

    fn value_bytes(&self, id: NodeId) -> f64 {
        let ty = self.device.fused.graph[id].ty;
        (4 * ty.width() * if ty.rows == Rows::Outputs { 1 } else { self.batch }) as f64
    }

    /// The time to fetch those of so many bytes of the host's experts that stay in the file.
    fn disk_seconds(&self, bytes: f64) -> f64 {
        let hosts = || self.placement.devices().filter(|device| !device.resolved.is_gpu());
        let mapped: f64 = hosts().map(|host| host.mapped_bytes as f64).sum();
        let resident: f64 = hosts().map(|host| host.memory.weights as f64).sum();
        bytes * mapped / (mapped + resident).max(1.0) / DISK_BANDWIDTH
    }

    fn computation(&self, step: &Step) -> Usage {
        let rates = processor(self.placement, &self.device.resolved);
        let Cost { macs, bytes } = self.cost(step);
        let bytes = bytes as f64;
        let seconds = rates.step_seconds + (bytes / rates.bandwidth).max(macs as f64 / rates.macs);
        match (self.device.resolved.is_gpu(), step.chosen_experts()) {
            (true, _) => Usage { seconds, gpu_bytes: bytes, ..Usage::default() },
            (false, None) => Usage { seconds, host_bytes: bytes, ..Usage::default() },
            (false, Some(_)) => {
                Usage { seconds: seconds + self.disk_seconds(bytes), host_bytes: bytes, ..Usage::default() }
            }
        }
    }

    /// What a step takes if it passes values to or from another device or rank.
    fn transfer(&self, step: &Step) -> Option<Usage> {
        if let Work::Send | Work::Receive = step.work {
            let bytes = step.reads.iter().chain(&step.writes).map(|&id| self.value_bytes(id)).sum();
            return Some(if self.device.resolved.is_gpu() { over_pcie(1, bytes) } else { Usage::default() });
        }
        // The sender pays a message's latency once, and each receiver its bytes.
        Some(match Message::of(&self.device.fused.graph, step)? {
            Message::Send(send, _) if send.ranks.iter().all(|rank| self.neighbours.contains(rank)) => over_pcie(1, 0.0),
            Message::Send(..) => Usage { seconds: NETWORK.latency, ..Usage::default() },
            Message::Receive(receive, id) if self.neighbours.contains(&receive.rank) => {
                over_pcie(0, self.value_bytes(id))
            }
            Message::Receive(_, id) => {
                let network_bytes = self.value_bytes(id);
                Usage { seconds: network_bytes / NETWORK.bandwidth, network_bytes, ..Usage::default() }
            }
        })
    }

    /// The GPU's time for all of an offloaded step's products, and the bytes of the experts that they read.
    fn on_gpu(&self, step: &OffloadedStep) -> Usage {
        let rates = processor(self.placement, &self.device.resolved);
        let Cost { macs, bytes } = self.cost(&self.device.fused.steps[step.index]);
        let seconds = (bytes as f64 / rates.bandwidth).max(macs as f64 / rates.offloaded_macs);
        Usage { seconds: rates.step_seconds + seconds, gpu_bytes: bytes as f64, ..Usage::default() }
    }

    /// An offloaded step in which the GPU takes the `cached` share of the products, and the CPU the rest meanwhile.
    fn beside_cpu(&self, step: &OffloadedStep, cached: f64) -> Usage {
        let fused = &self.device.fused.steps[step.index];
        let gpu = self.on_gpu(step);
        let cpu = processor(self.placement, &ResolvedDevice::Cpu);
        let host_bytes = (1.0 - cached) * gpu.gpu_bytes;
        let macs = (1.0 - cached) * self.cost(fused).macs as f64;
        let cpu_seconds = (host_bytes / cpu.bandwidth).max(macs / cpu.offloaded_macs) + self.disk_seconds(host_bytes);
        let work = Usage {
            seconds: cpu_seconds.max(cached * gpu.seconds),
            gpu_bytes: cached * gpu.gpu_bytes,
            host_bytes,
            ..gpu
        };
        if cached == 1.0 {
            return work;
        }
        let inputs = 4 * self.batch * step.inputs.iter().map(|input| input.row_words()).sum::<usize>();
        let results: f64 = fused.writes.iter().map(|&id| self.value_bytes(id)).sum();
        work + over_pcie(2, inputs as f64 + (1.0 - cached) * results)
    }

    /// An offloaded step whose experts are streamed, but for the `cached` share. It leaves out the time of the copies.
    fn streamed(&self, step: &OffloadedStep, cached: f64) -> Usage {
        let copied = (1.0 - cached) * step.bytes() as f64;
        Usage { host_bytes: copied, link_bytes: copied, ..self.on_gpu(step) }
    }
}

fn over_pcie(waits: usize, link_bytes: f64) -> Usage {
    Usage { seconds: waits as f64 * PCIE.latency + link_bytes / PCIE.bandwidth, link_bytes, ..Usage::default() }
}

/// The share of a GPU's offloaded experts that its expert cache holds.
fn cached_share(offload: &Offload) -> f64 {
    offload.cache_bytes as f64 / offloaded_bytes(offload) as f64
}

fn processor(placement: &Placement, device: &ResolvedDevice) -> Processor {
    match device {
        ResolvedDevice::TypicalGpu { .. } => CARD,
        ResolvedDevice::Gpu(gpu) if gpu.kind == AdapterKind::Discrete => CARD,
        ResolvedDevice::Gpu(gpu) if gpu.kind == AdapterKind::Integrated => INTEGRATED_GPU,
        _ => {
            let threads = placement.settings.cpu.threads as f64;
            let macs = threads * CPU_THREAD.macs;
            Processor {
                bandwidth: HOST_BANDWIDTH.min(threads * CPU_THREAD.bandwidth),
                macs,
                offloaded_macs: macs,
                ..CPU_THREAD
            }
        }
    }
}

/// Says what a prediction for these ranks rests on.
fn assumptions(ranks: &[Placement], machines: usize) -> Vec<String> {
    let rate = |quantity: f64| format!("{}/s", bytes(quantity as u64));
    let link = |name: &str, link: Link| {
        format!("{name} carries {} with a latency of {:.0} µs", rate(link.bandwidth), 1e6 * link.latency)
    };
    let mut lines =
        vec![format!("one sequence, {} tokens of context, no drafts", CONTEXT.min(ranks[0].settings.context))];
    for placement in ranks {
        for device in placement.devices() {
            let Processor { bandwidth, macs, offloaded_macs, .. } = processor(placement, &device.resolved);
            let name = if device.resolved.is_gpu() { "a GPU".to_owned() } else { device.label.clone() };
            lines.push(format!(
                "{name} reads {} and does {} multiply-accumulates a second",
                rate(bandwidth),
                count(macs as u64)
            ));
            if let Some(offload) = &device.offload {
                lines.push(format!("a GPU does {} of them with offloaded experts", count(offloaded_macs as u64)));
                let percent = 100.0 * cached_share(offload);
                lines.push(format!(
                    "all experts are equally likely, so the expert cache hits {percent:.0}%; real text hits more"
                ));
            }
            lines.extend(
                (device.mapped_bytes > 0).then(|| format!("experts in the file are read at {}", rate(DISK_BANDWIDTH))),
            );
        }
    }
    if ranks.len() > machines || ranks.iter().any(|placement| placement.devices().count() > 1) {
        lines.push(link("PCIe", PCIE));
    }
    lines.extend((machines > 1).then(|| link("the network", NETWORK)));
    let mut seen = std::collections::HashSet::new();
    lines.retain(|line| seen.insert(line.clone()));
    lines
}
