//! Lists the GPUs of this machine, through either API.

use crate::{Adapter, AdapterKind, Api, Result, unified_memory};

/// Lists the devices of an API: usable ones first, the best of those first, and software last.
///
/// With no driver or no device, the error says how to get one.
pub fn adapters(api: Api) -> Result<Vec<Adapter>> {
    let mut found: Vec<Adapter> = match api {
        #[cfg(feature = "cuda")]
        Api::Cuda => crate::cuda::adapters(),
        #[cfg(feature = "wgpu")]
        Api::Wgpu => crate::webgpu::adapters(),
        #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
        _ => Err(crate::Error::Unavailable(format!(
            "this build leaves out the `{}` feature",
            format!("{api:?}").to_lowercase()
        ))),
    }?;
    found.sort_by_key(|adapter| (adapter.kind == AdapterKind::Software, adapter.unusable.is_some(), adapter.kind));
    let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    for (index, adapter) in found.iter_mut().enumerate() {
        adapter.index = index;
        unified_memory::count_page_cache_as_free(adapter, &meminfo);
    }
    Ok(found)
}
