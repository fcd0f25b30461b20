//! What the system and the GPUs' drivers report.

use std::cell::OnceCell;
use std::env;
use std::thread::available_parallelism;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tensorweld_driver::{Adapter, Api};

/// The default number of CPU threads: one for each physical core that the process may use.
pub(crate) fn default_threads() -> usize {
    num_cpus::get_physical().min(available_parallelism().map_or(1, usize::from))
}

/// The bytes of system memory that this process may use, within the limits of its container or service.
#[derive(Debug, Clone, Copy)]
pub(crate) struct HostMemory {
    pub total: u64,
    /// Cached files count as free.
    pub free: u64,
}

impl HostMemory {
    /// Asks the system. It gives `None` on a system that does not tell.
    fn of_this_process() -> Option<Self> {
        let mut system = System::new();
        let pid = sysinfo::get_current_pid().ok()?;
        system.refresh_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
        let groups = [system.cgroup_limits(), system.process(pid).and_then(|process| process.cgroup_limits())];
        let whole = Self { total: system.total_memory(), free: system.available_memory() };
        let within = groups.into_iter().flatten().fold(whole, |outer, group| Self {
            total: outer.total.min(group.total_memory),
            free: outer.free.min(group.total_memory.saturating_sub(group.rss)),
        });
        (whole.total > 0).then_some(within)
    }
}

/// The memory and the GPUs of a machine. Starting a driver takes time, so an API is asked only when its answer matters.
pub(crate) struct Machine {
    cuda: OnceCell<Result<Vec<Adapter>, String>>,
    wgpu: OnceCell<Result<Vec<Adapter>, String>>,
    /// Whether `CUDA_VISIBLE_DEVICES` says which NVIDIA cards this process may use.
    pub restricts_cuda: bool,
    pub memory: Option<HostMemory>,
}

impl Machine {
    /// The machine that the process runs on.
    pub fn this() -> Self {
        let restricts_cuda = env::var_os("CUDA_VISIBLE_DEVICES").is_some();
        Self { cuda: OnceCell::new(), wgpu: OnceCell::new(), restricts_cuda, memory: HostMemory::of_this_process() }
    }

    /// A machine whose APIs give these answers.
    #[cfg(test)]
    pub fn with(cuda: Result<Vec<Adapter>, &str>, wgpu: Result<Vec<Adapter>, &str>) -> Self {
        let numbered = |mut found: Result<Vec<Adapter>, &str>| {
            for (index, adapter) in found.iter_mut().flatten().enumerate() {
                adapter.index = index;
            }
            found.map_err(str::to_owned).into()
        };
        Self { cuda: numbered(cuda), wgpu: numbered(wgpu), restricts_cuda: false, memory: None }
    }

    /// An API's devices, best first, or why it has none, with the remedy.
    pub fn adapters(&self, api: Api) -> Result<&[Adapter], &str> {
        let answer = match api {
            Api::Cuda => &self.cuda,
            Api::Wgpu => &self.wgpu,
        };
        let ask = || tensorweld_driver::adapters(api).map_err(|why| why.to_string());
        answer.get_or_init(ask).as_deref().map_err(String::as_str)
    }
}
