//! The free memory of NVIDIA's GPUs that share the system's, as in DGX Spark and Jetson.
//!
//! Their driver counts Linux's page cache as used, though the kernel gives it up on demand. A model that has just been
//! downloaded or read would thus seem to leave no room for itself.

use crate::{Adapter, AdapterKind};

/// Corrects an adapter's free memory from the text of `/proc/meminfo`, if it is such a GPU.
pub(crate) fn count_page_cache_as_free(adapter: &mut Adapter, meminfo: &str) {
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let available = line.and_then(|line| line.trim().strip_suffix(" kB")?.parse::<u64>().ok()).map(|kib| kib << 10);
    let is_unified = adapter.kind == AdapterKind::Integrated && adapter.vendor == Adapter::NVIDIA;
    if let Some(available) = available.filter(|_| is_unified && adapter.unusable.is_none()) {
        adapter.free_bytes = Some(available.min(adapter.total_bytes.unwrap_or(u64::MAX)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Api;

    #[test]
    fn only_a_gpu_on_the_systems_memory_gets_the_page_cache() {
        let free = |kind, meminfo| {
            let reported = Adapter::imaginary(Api::Cuda, kind, "GB10");
            let mut adapter = Adapter { total_bytes: Some(120 << 30), free_bytes: Some(2 << 30), ..reported };
            count_page_cache_as_free(&mut adapter, meminfo);
            adapter.free_bytes.unwrap() >> 30
        };
        let meminfo = "MemTotal:       125829120 kB\nMemFree:         2097152 kB\nMemAvailable:   104857600 kB\n";
        assert_eq!(
            [
                free(AdapterKind::Integrated, meminfo),
                free(AdapterKind::Discrete, meminfo),
                free(AdapterKind::Integrated, "")
            ],
            [100, 2, 2]
        );
    }
}
