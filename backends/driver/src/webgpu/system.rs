//! Asks Metal, Vulkan or DirectX 12 for what wgpu does not tell about an adapter: its memory, and whether it is Apple
//! silicon.

use crate::AdapterKind;

/// What the native API reports about an adapter.
#[derive(Default)]
pub(super) struct Hardware {
    pub total_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// Whether the GPU is an M1 or later, which has planes of 32 and simdgroup matrix instructions.
    pub apple_silicon: bool,
}

#[cfg(target_vendor = "apple")]
pub(super) fn inspect(adapter: &wgpu::Adapter, _: AdapterKind) -> Option<Hardware> {
    use objc2_metal::{MTLCopyAllDevices, MTLDevice, MTLGPUFamily};

    // wgpu keeps its own handle private.
    let name = adapter.get_info().name;
    let device = MTLCopyAllDevices().into_iter().find(|device| device.name().to_string() == name)?;
    let total = Some(device.recommendedMaxWorkingSetSize()).filter(|&bytes| bytes > 0);
    Some(Hardware {
        total_bytes: total,
        free_bytes: total.map(|total| total.saturating_sub(device.currentAllocatedSize() as u64)),
        apple_silicon: device.supportsFamily(MTLGPUFamily::Apple7),
    })
}

#[cfg(not(target_vendor = "apple"))]
pub(super) fn inspect(adapter: &wgpu::Adapter, kind: AdapterKind) -> Option<Hardware> {
    match adapter.get_info().backend {
        #[cfg(windows)]
        wgpu::Backend::Dx12 => dxgi_budget(adapter, kind),
        wgpu::Backend::Vulkan => vulkan_heaps(adapter, kind),
        _ => None,
    }
}

/// The size of the heaps that buffers go to, and their free part if the driver has `VK_EXT_memory_budget`.
#[cfg(not(target_vendor = "apple"))]
#[allow(unsafe_code)]
fn vulkan_heaps(adapter: &wgpu::Adapter, kind: AdapterKind) -> Option<Hardware> {
    use ash::vk;

    // SAFETY: The handles are only queried, and only while `adapter` is borrowed.
    let raw = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let shared = raw.shared_instance();
    let device = raw.raw_physical_device();
    // SAFETY: The device belongs to this instance.
    let memory = unsafe { shared.raw_instance().get_physical_device_memory_properties(device) };

    let capabilities = raw.physical_device_capabilities();
    let has_budget = capabilities.supports_extension(ash::ext::memory_budget::NAME)
        && shared.instance_api_version().min(capabilities.properties().api_version) >= vk::API_VERSION_1_1;
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    if has_budget {
        let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: Vulkan 1.1 has this function, and the device has the extension that is asked about.
        unsafe { shared.raw_instance().get_physical_device_memory_properties2(device, &mut query) };
    }

    // Buffers go to device-local heaps. A card's second such heap is a window onto its first.
    let heaps = memory.memory_heaps_as_slice();
    let local = (0..heaps.len()).filter(|&heap| heaps[heap].flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let used: Vec<_> = match kind {
        AdapterKind::Discrete => local.max_by_key(|&heap| heaps[heap].size).into_iter().collect(),
        _ => local.collect(),
    };
    let free = used.iter().map(|&heap| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap])).sum();
    Some(Hardware {
        total_bytes: Some(used.iter().map(|&heap| heaps[heap].size).sum()).filter(|&bytes| bytes > 0),
        free_bytes: has_budget.then_some(free),
        apple_silicon: false,
    })
}

/// The memory that Windows lets this process use on the adapter.
#[cfg(windows)]
#[allow(unsafe_code)]
fn dxgi_budget(adapter: &wgpu::Adapter, kind: AdapterKind) -> Option<Hardware> {
    use windows::Win32::Graphics::Dxgi::DXGI_MEMORY_SEGMENT_GROUP_LOCAL;

    // SAFETY: The handle is only queried, and only while `adapter` is borrowed.
    let raw = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    let local = raw.raw_adapter().query_video_memory_info(DXGI_MEMORY_SEGMENT_GROUP_LOCAL).ok()?;
    // SAFETY: The call takes nothing but the live adapter.
    let description = unsafe { raw.raw_adapter().GetDesc1() }.ok()?;
    let borrowed = if kind == AdapterKind::Discrete { 0 } else { description.SharedSystemMemory };
    Some(Hardware {
        total_bytes: Some(local.Budget.max((description.DedicatedVideoMemory + borrowed) as u64)),
        free_bytes: Some(local.Budget.saturating_sub(local.CurrentUsage)),
        apple_silicon: false,
    })
}
