//! Lists wgpu's adapters, and works out what kernels may assume on each.

use std::sync::{Arc, OnceLock};

use wgpu::{AdapterInfo, Backend, Backends, DeviceType, Features};

use super::faults::catch_panic;
use super::system;
use crate::{Adapter, AdapterKind, Api, Error, Language, MatrixUnit, Result, Target};

/// The limits that WebGPU guarantees, which are the least that kernels are written for.
const MIN_UNITS: u32 = 256;
const MIN_SHARED_BYTES: usize = 16 << 10;
const MIN_BINDINGS: usize = 8;

/// The remedy for a machine on which wgpu finds no GPU.
const GET_A_DRIVER: &str = if cfg!(target_vendor = "apple") {
    "Metal needs macOS to be running on the hardware itself"
} else if cfg!(windows) {
    "install the driver from the GPU's maker"
} else {
    "install the Vulkan loader and your GPU's Vulkan driver (on Debian and Ubuntu, libvulkan1 with \
     mesa-vulkan-drivers or NVIDIA's driver)"
};

/// Lists at least one adapter: one for each physical device, those with more memory first.
pub(crate) fn adapters() -> Result<Vec<Adapter>> {
    // OpenGL lacks the limits and the features that kernels need.
    let backends = Backends::from_env().unwrap_or_default() & Backends::PRIMARY;
    let none = |why: &str| Error::Unavailable(format!("{why}; {GET_A_DRIVER}, or run with --device cpu"));
    let found = catch_panic(|| list(backends)).map_err(|cause| none(&format!("wgpu cannot start: {cause}")))?;
    match std::env::var("WGPU_BACKEND") {
        _ if !found.is_empty() => Ok(found),
        Ok(chosen) => Err(Error::Unavailable(format!(
            "wgpu finds no GPU with WGPU_BACKEND={chosen}; unset that or set it to vulkan, metal or dx12, or run with \
             --device cpu"
        ))),
        Err(_) => Err(none("wgpu finds no GPU")),
    }
}

/// The adapters of these backends, with one for each physical device.
fn list(backends: Backends) -> Vec<Adapter> {
    // Some Vulkan drivers crash when threads create and destroy instances at once.
    static INSTANCE: OnceLock<wgpu::Instance> = OnceLock::new();
    let instance = INSTANCE.get_or_init(|| {
        // Debug builds would otherwise load validation layers, which print. WGPU_VALIDATION=1 still does.
        let flags = wgpu::InstanceFlags::empty().with_env();
        let defaults = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
        wgpu::Instance::new(wgpu::InstanceDescriptor { backends, flags, ..defaults })
    });

    let mut all = pollster::block_on(instance.enumerate_adapters(backends));
    // DirectX 12 has subgroups only with a compiler that Windows does not ship.
    all.sort_by_key(|adapter| adapter.get_info().backend == Backend::Dx12);
    let mut distinct: Vec<wgpu::Adapter> = Vec::new();
    for adapter in all {
        if !distinct.iter().any(|kept| same_device(&kept.get_info(), &adapter.get_info())) {
            distinct.push(adapter);
        }
    }
    let mut found: Vec<_> = distinct.into_iter().map(describe).collect();
    found.sort_by_key(|adapter| std::cmp::Reverse(adapter.total_bytes));
    found
}

/// Whether two APIs, or two drivers for one API, show the same hardware.
fn same_device(a: &AdapterInfo, b: &AdapterInfo) -> bool {
    if a.backend == b.backend {
        a.driver != b.driver && !a.device_pci_bus_id.is_empty() && a.device_pci_bus_id == b.device_pci_bus_id
    } else {
        (a.vendor, a.device) == (b.vendor, b.device)
    }
}

fn describe(adapter: wgpu::Adapter) -> Adapter {
    let info = adapter.get_info();
    let limits = adapter.limits();
    let kind = match info.device_type {
        DeviceType::DiscreteGpu | DeviceType::VirtualGpu => AdapterKind::Discrete,
        DeviceType::IntegratedGpu | DeviceType::Other => AdapterKind::Integrated,
        DeviceType::Cpu => AdapterKind::Software,
    };
    // Software reports made-up figures.
    let hardware =
        if kind == AdapterKind::Software { None } else { system::inspect(&adapter, kind) }.unwrap_or_default();
    let target = target(&adapter, hardware.apple_silicon);

    let units = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
    let too_small = units < MIN_UNITS || target.shared_bytes < MIN_SHARED_BYTES || target.bindings < MIN_BINDINGS;
    let unusable = too_small.then(|| {
        format!(
            "a workgroup may have {units} threads, {} bytes of shared memory and {} buffers, and kernels need \
             {MIN_UNITS}, {MIN_SHARED_BYTES} and {MIN_BINDINGS}; update its driver, or run with --device cpu",
            target.shared_bytes, target.bindings,
        )
    });
    let interface = match info.backend {
        Backend::Dx12 => "DX12".to_owned(),
        backend => format!("{backend:?}"),
    };
    Adapter {
        api: Api::Wgpu,
        index: 0,
        name: info.name,
        interface,
        kind,
        vendor: if hardware.apple_silicon { Adapter::APPLE } else { info.vendor },
        total_bytes: hardware.total_bytes,
        free_bytes: hardware.free_bytes,
        target,
        unusable,
        handle: Some(Arc::new(adapter)),
    }
}

/// What kernels may assume on this adapter.
fn target(adapter: &wgpu::Adapter, apple_silicon: bool) -> Target {
    let info = adapter.get_info();
    let limits = adapter.limits();
    let features = adapter.features();
    let plane = match features.contains(Features::SUBGROUP) {
        false => 1,
        // wgpu gives one range for all of Metal's devices.
        true if apple_silicon => 32,
        true => 1 << info.subgroup_min_size.clamp(1, 32).ilog2(),
    };
    let has_matrices = apple_silicon && features.contains(Features::SUBGROUP | Features::PASSTHROUGH_SHADERS);
    let largest = limits.max_buffer_size.min(limits.max_storage_buffer_binding_size).min(Target::LARGEST_BUFFER as u64);
    let bindings = limits.max_storage_buffers_per_shader_stage.min(limits.max_bindings_per_bind_group) as usize;
    Target {
        language: Language::Wgsl,
        matrix: has_matrices.then_some(MatrixUnit::Simdgroup),
        plane,
        shared_bytes: limits.max_compute_workgroup_storage_size as usize,
        buffer_bytes: largest as usize / Target::ALIGNMENT * Target::ALIGNMENT,
        // On Metal, wgpu takes one of the bindings that it advertises for the lengths of the others.
        bindings: bindings.saturating_sub(usize::from(info.backend == Backend::Metal)),
        has_fma: info.device_type != wgpu::DeviceType::Cpu,
        ..Target::typical(Language::Wgsl)
    }
}
