//! The memory that devices may use, and how much of it a model and its sequences take.

use tensorweld_codegen::Memory;
use tensorweld_driver::Kind;
use tensorweld_graph::PAGE_TOKENS;

use super::planner::Purpose;
use crate::Device;
use crate::device::{Backend, HostMemory};
use crate::units::bytes;

/// A tenth of each pool, but no more than this, is left for what is not counted: a GPU driver's context, compiled
/// kernels and staging, or the process itself and its tokenizer.
const MAX_HEADROOM: u64 = 500_000_000;

/// A number of slots, each for one sequence or snapshot, and of pages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Capacity {
    pub slots: usize,
    pub pages: usize,
}

/// Every limit that a placement must keep.
#[derive(Debug, Default)]
pub(crate) struct Budget(Vec<Pool>);

/// Memory that one or more devices draw on: a GPU's, the system's, or what the user allows a device.
#[derive(Debug)]
pub(super) struct Pool {
    /// Indices of devices.
    pub seats: Vec<usize>,
    /// Such as `the GPU has 24.0 GB free`.
    pub supply: String,
    pub is_stated: bool,
    bytes: u64,
    /// What its devices take at once, for each sequence, and for each page.
    demand: [u64; 3],
}

impl Budget {
    /// The pools of devices with these backends and stated limits, with nothing taken from them yet.
    pub(super) fn new(seats: &[(&Backend, Option<u64>)], host: Option<HostMemory>, purpose: Purpose) -> Self {
        let mut pools = Vec::new();
        let mut add = |seats: Vec<usize>, bytes, supply, is_stated| {
            pools.push(Pool { seats, supply, is_stated, bytes, demand: [0; 3] });
        };
        let is_real = |at: &usize| purpose == Purpose::Loading || seats[*at].1.is_none();
        let real = |is_member: &dyn Fn(&Backend) -> bool| -> Vec<usize> {
            (0..seats.len()).filter(is_real).filter(|&at| is_member(seats[at].0)).collect()
        };
        for (at, &(backend, stated)) in seats.iter().enumerate() {
            if let Some(limit) = stated.filter(|_| !matches!(backend, Backend::Reference)) {
                add(vec![at], limit, format!("--memory-limit allows {}", bytes(limit)), true);
            }
            let Backend::Gpu(gpu) = backend else { continue };
            let sharing = real(&|other| matches!(other, Backend::Gpu(it) if Device::of(it) == Device::of(gpu)));
            if let Some(room) = gpu.free_bytes.or(gpu.total_bytes).filter(|_| sharing.first() == Some(&at)) {
                let free = if gpu.free_bytes.is_some() { " free" } else { "" };
                let shared = if gpu.kind == Kind::Integrated { ", shared with the CPU" } else { "" };
                add(sharing, room, format!("the GPU has {}{free}{shared}", bytes(room)), false);
            }
        }

        // An integrated GPU's own figure is already a share of the system's memory, so alone it counts only once.
        let is_kind = |backend: &Backend, kind| matches!(backend, Backend::Gpu(gpu) if gpu.kind == kind);
        let is_host = |backend: &Backend| matches!(backend, Backend::Cpu) || is_kind(backend, Kind::Software);
        if let Some(HostMemory { total, free }) = host.filter(|_| !real(&is_host).is_empty()) {
            let sharing = real(&|backend| is_host(backend) || is_kind(backend, Kind::Integrated));
            // A stated limit may claim memory that other programs hold, since the system can swap those out.
            if sharing.iter().all(|&at| seats[at].1.is_some()) {
                add(sharing, total, format!("the system has {}", bytes(total)), false);
            } else {
                add(sharing, free, format!("the system has {} free", bytes(free)), false);
            }
        }
        Self(pools)
    }

    /// Sets what each device takes.
    pub(super) fn charge(&mut self, memories: &[Memory]) {
        for pool in &mut self.0 {
            let total = |part: fn(&Memory) -> usize| {
                pool.seats.iter().map(|&at| part(&memories[at]) as u64).fold(0, u64::saturating_add)
            };
            pool.demand =
                [total(|it| it.weights + it.working), total(|it| it.slot), total(|it| it.page + it.page_extra)];
        }
    }

    pub(super) fn pools_of(&self, seat: usize) -> impl Iterator<Item = &Pool> {
        self.0.iter().filter(move |pool| pool.seats.contains(&seat))
    }

    /// The most that a device can have, if that is known.
    pub fn limit(&self, seat: usize) -> Option<u64> {
        self.pools_of(seat).map(|pool| pool.bytes).min()
    }

    /// As [`limit`](Self::limit), if the devices of each pool shared it equally.
    pub(super) fn fair_share(&self, seat: usize) -> Option<u64> {
        self.pools_of(seat).map(|pool| pool.bytes / pool.seats.len() as u64).min()
    }

    /// The pool with room for the shortest sequence.
    pub(super) fn tightest(&self) -> Option<&Pool> {
        self.0.iter().min_by_key(|pool| pool.tokens())
    }

    pub(super) fn pools(&self) -> &[Pool] {
        &self.0
    }

    /// Memory that state has once taken is never returned, so slots and pages get their shares beforehand. Up to `slots`
    /// get as much as half of what one sequence of `tokens` leaves, and pages get the rest.
    pub(super) fn capacity(&self, slots: usize, tokens: usize) -> Capacity {
        let most = |pool: &Pool| {
            let [_, slot, page] = pool.demand;
            let spare = pool.spare(1).saturating_sub(page.saturating_mul(tokens.div_ceil(PAGE_TOKENS) as u64));
            (spare / 2).checked_div(slot).map_or(slots, |more| 1 + more.min(slots as u64 - 1) as usize)
        };
        let slots = self.0.iter().map(most).fold(slots, usize::min);
        Capacity { slots, pages: self.0.iter().map(|pool| pool.pages(slots)).fold(usize::MAX, usize::min) }
    }
}

impl Pool {
    /// The least size that would hold one sequence of this length, headroom included.
    pub fn needed_for(&self, tokens: usize) -> u64 {
        let [base, slot, page] = self.demand;
        let taken = page.saturating_mul(tokens.div_ceil(PAGE_TOKENS) as u64).saturating_add(base).saturating_add(slot);
        taken.saturating_add((taken / 9).min(MAX_HEADROOM))
    }

    /// What is left for pages beside this many slots.
    fn spare(&self, slots: usize) -> u64 {
        let [base, slot, _] = self.demand;
        let usable = self.bytes - self.bytes.div_ceil(10).min(MAX_HEADROOM);
        usable.saturating_sub(base).saturating_sub(slot.saturating_mul(slots as u64))
    }

    fn pages(&self, slots: usize) -> usize {
        usize::try_from(self.spare(slots) / self.demand[2].max(1)).unwrap_or(usize::MAX)
    }

    /// The longest single sequence that fits, in whole pages.
    pub fn tokens(&self) -> usize {
        self.pages(1).saturating_mul(PAGE_TOKENS)
    }

    /// Its size beside what a sequence of this length needs.
    pub fn compare(&self, tokens: usize) -> String {
        format!(
            "the model needs {} there with {tokens} tokens of context, and {}",
            bytes(self.needed_for(tokens)),
            self.supply
        )
    }
}
