//! The memory budget: what devices may use, and how much of it a model and its KV cache take.

use tensorweld_codegen::Memory;
use tensorweld_driver::AdapterKind;
use tensorweld_graph::PAGE_TOKENS;

use crate::Device;
use crate::device::{HostMemory, ResolvedDevice};
use crate::distributed::DeviceAssignment;
use crate::kv_cache::Capacity;
use crate::units::bytes;

/// A tenth of each pool, but no more than this, is left for what is not counted: a GPU driver's context, compiled
/// kernels and staging, or the process itself and its tokenizer.
const MAX_HEADROOM: u64 = 500_000_000;

/// What a placement is made for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The model is to run here, so real memory binds.
    Loading,
    /// The model is only described, so a stated limit stands for a device's whole memory.
    Inspection,
}

/// One device that asks for a share of the budget.
#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub device: &'a ResolvedDevice,
    /// What `--memory-limit` allows the device.
    pub stated_limit: Option<u64>,
}

/// How many slots a model has a use for.
#[derive(Clone, Copy)]
pub(super) struct SlotDemand {
    /// The number that is worth a shorter context.
    pub wanted: usize,
    /// The most, which is no less.
    pub max: usize,
}

/// Every limit on memory that a placement must keep.
#[derive(Debug, Default)]
pub(crate) struct Budget {
    pools: Vec<Pool>,
}

/// Memory that one or more devices draw on: a GPU's, the system's, or what the user allows a device.
#[derive(Debug)]
pub(super) struct Pool {
    /// The indices of the devices that draw on it.
    pub devices: Vec<usize>,
    /// Its size in words, such as `the GPU has 24.0 GB free`.
    pub supply: String,
    /// Whether it is the user's `--memory-limit`.
    pub is_stated: bool,
    bytes: u64,
    demand: Demand,
}

/// The bytes that the devices of a pool take together.
#[derive(Debug, Default, Clone, Copy)]
struct Demand {
    /// What weights and activations take at load.
    base: u64,
    per_slot: u64,
    per_page: u64,
}

impl Budget {
    /// The pools of these devices, with nothing taken from them yet.
    pub(super) fn new(claims: &[Claim<'_>], host: Option<HostMemory>, purpose: Purpose) -> Self {
        let mut pools = Vec::new();
        let mut add = |devices: Vec<usize>, bytes, supply, is_stated| {
            pools.push(Pool { devices, supply, is_stated, bytes, demand: Demand::default() });
        };
        // The devices of some kind that are bound by real memory.
        let bound = |is_member: &dyn Fn(&ResolvedDevice) -> bool| -> Vec<usize> {
            let is_bound = |claim: &Claim| purpose == Purpose::Loading || claim.stated_limit.is_none();
            (0..claims.len()).filter(|&index| is_bound(&claims[index]) && is_member(claims[index].device)).collect()
        };

        for (index, &Claim { device, stated_limit }) in claims.iter().enumerate() {
            if let Some(limit) = stated_limit.filter(|_| !matches!(device, ResolvedDevice::Reference)) {
                add(vec![index], limit, format!("--memory-limit allows {}", bytes(limit)), true);
            }
            let ResolvedDevice::Gpu(gpu) = device else { continue };
            // A GPU that is named twice has one pool.
            let sharing =
                bound(&|other| matches!(other, ResolvedDevice::Gpu(other) if Device::of(other) == Device::of(gpu)));
            if let Some(size) = gpu.free_bytes.or(gpu.total_bytes).filter(|_| sharing.first() == Some(&index)) {
                let free = if gpu.free_bytes.is_some() { " free" } else { "" };
                let shared = if gpu.kind == AdapterKind::Integrated { ", shared with the CPU" } else { "" };
                add(sharing, size, format!("the GPU has {}{free}{shared}", bytes(size)), false);
            }
        }

        // An integrated GPU's own figure is already a share of the system's memory, so alone it counts only once.
        let is_kind = |device: &ResolvedDevice, kind| matches!(device, ResolvedDevice::Gpu(gpu) if gpu.kind == kind);
        let is_host =
            |device: &ResolvedDevice| matches!(device, ResolvedDevice::Cpu) || is_kind(device, AdapterKind::Software);
        if let Some(HostMemory { total, free }) = host.filter(|_| !bound(&is_host).is_empty()) {
            let sharing = bound(&|device| is_host(device) || is_kind(device, AdapterKind::Integrated));
            // A stated limit may claim memory that other programs hold, since the system can swap those out.
            if sharing.iter().all(|&index| claims[index].stated_limit.is_some()) {
                add(sharing, total, format!("the system has {}", bytes(total)), false);
            } else {
                add(sharing, free, format!("the system has {} free", bytes(free)), false);
            }
        }
        Self { pools }
    }

    /// Sets what each device takes.
    pub(super) fn charge(&mut self, assignments: &[DeviceAssignment]) {
        for pool in &mut self.pools {
            let total = |part: fn(&Memory) -> usize| {
                pool.devices.iter().map(|&index| part(&assignments[index].memory) as u64).fold(0, u64::saturating_add)
            };
            pool.demand = Demand {
                base: total(|memory| memory.weights + memory.working),
                per_slot: total(|memory| memory.slot),
                per_page: total(|memory| memory.page + memory.page_extra),
            };
        }
    }

    pub(super) fn pools(&self) -> &[Pool] {
        &self.pools
    }

    /// The pools that the device of this index draws on.
    pub(super) fn pools_of(&self, device: usize) -> impl Iterator<Item = &Pool> {
        self.pools.iter().filter(move |pool| pool.devices.contains(&device))
    }

    /// The most bytes that a device can have, if that is known.
    pub fn limit(&self, device: usize) -> Option<u64> {
        self.pools_of(device).map(|pool| pool.bytes).min()
    }

    /// The bytes that a device would have if the devices of each pool shared it equally.
    pub(super) fn fair_share(&self, device: usize) -> Option<u64> {
        self.pools_of(device).map(|pool| pool.bytes / pool.devices.len() as u64).min()
    }

    /// The pool with room for the shortest sequence.
    pub(super) fn tightest(&self) -> Option<&Pool> {
        self.pools.iter().min_by_key(|pool| pool.max_tokens())
    }

    /// Divides the memory for state between slots and pages, since what one has taken is never returned to the other.
    ///
    /// Up to `demand.wanted` slots get as much as half of what one sequence of the preferred context leaves. Further
    /// ones, up to `demand.max`, get half of what one of the whole context then leaves. Pages get the rest.
    pub(super) fn capacity(&self, demand: SlotDemand, preferred_context: usize, context: usize) -> Capacity {
        let add_slots = |slots: usize, context: usize, max: usize| {
            let affordable = |pool: &Pool| {
                let spare = pool.spare_bytes(slots).saturating_sub(pool.demand.kv_cache_bytes(context));
                (spare / 2).checked_div(pool.demand.per_slot).unwrap_or(u64::MAX)
            };
            slots + self.pools.iter().map(affordable).fold((max - slots) as u64, u64::min) as usize
        };
        let mut slots = add_slots(1, preferred_context, demand.wanted);
        if slots == demand.wanted {
            slots = add_slots(slots, context, demand.max);
        }
        let pages = self.pools.iter().map(|pool| pool.max_pages(slots)).fold(usize::MAX, usize::min);
        Capacity { slots, pages }
    }

    /// The least that any pool of a device has left beside one sequence of this length.
    pub(super) fn spare_beside(&self, device: usize, tokens: usize) -> Option<u64> {
        self.left_beside(device, Capacity { slots: 1, pages: tokens.div_ceil(PAGE_TOKENS) })
    }

    /// The least that any pool of a device has left once it holds `capacity`.
    pub(super) fn left_beside(&self, device: usize, capacity: Capacity) -> Option<u64> {
        let pages = |pool: &Pool| pool.demand.per_page.saturating_mul(capacity.pages as u64);
        self.pools_of(device).map(|pool| pool.spare_bytes(capacity.slots).saturating_sub(pages(pool))).min()
    }
}

impl Demand {
    /// The bytes of the pages of one sequence of this length.
    fn kv_cache_bytes(self, tokens: usize) -> u64 {
        self.per_page.saturating_mul(tokens.div_ceil(PAGE_TOKENS) as u64)
    }
}

impl Pool {
    /// The smallest pool that would hold the model with one sequence of this length, headroom included.
    pub fn needed_for(&self, tokens: usize) -> u64 {
        let taken =
            self.demand.kv_cache_bytes(tokens).saturating_add(self.demand.base).saturating_add(self.demand.per_slot);
        taken.saturating_add((taken / 9).min(MAX_HEADROOM))
    }

    /// The bytes that are left for pages beside this many slots.
    fn spare_bytes(&self, slots: usize) -> u64 {
        let usable = self.bytes - self.bytes.div_ceil(10).min(MAX_HEADROOM);
        usable.saturating_sub(self.demand.base).saturating_sub(self.demand.per_slot.saturating_mul(slots as u64))
    }

    fn max_pages(&self, slots: usize) -> usize {
        usize::try_from(self.spare_bytes(slots) / self.demand.per_page.max(1)).unwrap_or(usize::MAX)
    }

    /// The longest single sequence that fits, in whole pages.
    pub fn max_tokens(&self) -> usize {
        self.max_pages(1).saturating_mul(PAGE_TOKENS)
    }

    /// A sentence that sets the pool's size beside what a sequence of this length needs.
    pub fn compare(&self, tokens: usize) -> String {
        let needed = bytes(self.needed_for(tokens));
        format!("the model needs {needed} there with {tokens} tokens of context, and {}", self.supply)
    }
}
