//! Lists NVIDIA's GPUs, and pairs each with a compiler.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::Arc;
use std::thread;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute};

use super::api::{self, Version, check};
use super::compiler::Compiler;
use super::context::Context;
use super::driver::Device;
use crate::{Adapter, AdapterKind, Api, Card, Result, Target};

/// The first compute capability with `dp4a`.
const OLDEST_CAPABILITY: Version = Version { major: 6, minor: 1 };
/// The first compute capability with `mma.m16n8k32`.
const TENSOR_CORES: Version = Version { major: 8, minor: 0 };
/// The first compute capability with programmatic dependent launch (`griddepcontrol`).
const DEPENDENT_LAUNCH: Version = Version { major: 9, minor: 0 };

/// Lists at least one GPU, in CUDA's own order, which puts the fastest first and follows `CUDA_VISIBLE_DEVICES`.
pub(crate) fn adapters() -> Result<Vec<Adapter>> {
    let driver = api::initialise()?;
    let mut count = 0;
    // SAFETY: It writes one integer.
    check(unsafe { api::cuDeviceGetCount(&mut count) }, "the list of GPUs")?;

    // Free memory is known only inside a context, which takes a good part of a second to make.
    let results: Vec<_> = thread::scope(|scope| {
        let spawn = |ordinal| thread::Builder::new().spawn_scoped(scope, move || describe(ordinal, driver)).ok();
        let threads: Vec<_> = (0..count).map(|ordinal| (ordinal, spawn(ordinal))).collect();
        let mut results = Vec::new();
        for (ordinal, thread) in threads {
            let result = thread.and_then(|thread| thread.join().ok());
            results.push(result.unwrap_or_else(|| describe(ordinal, driver)));
        }
        results
    });
    // One broken card does not hide the others.
    let found: Vec<_> = results.iter().flatten().cloned().collect();
    match results.into_iter().find_map(Result::err) {
        _ if !found.is_empty() => Ok(found),
        Some(error) => Err(error),
        None => Err(api::no_device()),
    }
}

/// Queries the GPU with this ordinal, under a driver that supports the CUDA version `driver`.
fn describe(ordinal: i32, driver: Version) -> Result<Adapter> {
    const PURPOSE: &str = "the list of GPUs";
    let mut handle = 0;
    let mut name = [0u8; 256];
    let mut total = 0;
    // SAFETY: Each call writes only to the local that it is given, and leaves the last byte of the name zero.
    unsafe {
        check(api::cuDeviceGet(&mut handle, ordinal), PURPOSE)?;
        check(api::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, handle), PURPOSE)?;
        check(api::cuDeviceTotalMem_v2(&mut total, handle), PURPOSE)?;
    }
    let attribute = |which| {
        let mut value = 0;
        // SAFETY: It writes one integer.
        check(unsafe { api::cuDeviceGetAttribute(&mut value, which, handle) }, PURPOSE).map(|()| value)
    };
    let capability = Version {
        major: attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        minor: attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    };
    let integrated = attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
    let card = Card {
        capability: (10 * capability.major + capability.minor) as u32,
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
    };

    let has_virtual_memory = attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? != 0;
    let usable = prepare(handle, driver, capability, has_virtual_memory);
    Ok(Adapter {
        api: Api::Cuda,
        index: 0,
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        interface: format!("CUDA {driver}, sm_{}{}", capability.major, capability.minor),
        kind: if integrated { AdapterKind::Integrated } else { AdapterKind::Discrete },
        vendor: Adapter::NVIDIA,
        total_bytes: Some(total as u64),
        free_bytes: usable.as_ref().ok().map(|(_, free)| *free),
        target: Target::cuda((capability >= TENSOR_CORES).then_some(card)),
        unusable: usable.as_ref().err().map(ToString::to_string),
        handle: usable.ok().map(|(device, _)| Arc::new(device) as _),
    })
}

/// Finds a compiler for the device. Returns it with the bytes that are free once a context exists.
fn prepare(handle: CUdevice, driver: Version, capability: Version, has_virtual_memory: bool) -> Result<(Device, u64)> {
    if capability < OLDEST_CAPABILITY {
        let why = format!("its compute capability is {capability}, and kernels need {OLDEST_CAPABILITY}");
        return Err(api::unavailable(why, "use a newer card"));
    }
    let compiler = Compiler::find(driver, capability)?;
    let has_dependent_launch = capability >= DEPENDENT_LAUNCH && api::has_programmatic_edges();
    Ok((Device { handle, compiler, has_dependent_launch, has_virtual_memory }, Context::retain(handle)?.free_bytes()?))
}
