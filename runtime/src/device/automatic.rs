//! Finds the best device for `--device auto`.

use tensorweld_driver::{Adapter, AdapterKind, Api};

use super::resolved::gpu_label;
use super::{Device, Machine};

/// Returns the first real GPU that `try_gpu` accepts, or else the CPU, with the reasons. CUDA's come before wgpu's, and
/// cards before integrated ones. A rejection continues a sentence that begins with the GPU's name.
pub(crate) fn choose_automatically(
    machine: &Machine,
    mut try_gpu: impl FnMut(Device) -> Result<String, String>,
) -> (Device, String) {
    let cuda = machine.adapters(Api::Cuda);
    let cuda_works = cuda.is_ok_and(|cards| cards.iter().any(|card| card.unusable.is_none()));
    let all = [Api::Cuda, Api::Wgpu].into_iter().flat_map(|api| machine.adapters(api).unwrap_or_default());

    let mut passed_over = Vec::new();
    for adapter in all.filter(|adapter| adapter.kind != AdapterKind::Software) {
        let name = gpu_label(adapter);
        if adapter.api == Api::Wgpu && adapter.vendor == Adapter::NVIDIA {
            // CUDA has already judged this card, from better figures, or was told to keep off it.
            if cuda_works {
                continue;
            } else if cuda.is_err() && machine.restricts_cuda {
                passed_over.push(format!("{name} may be hidden by CUDA_VISIBLE_DEVICES"));
                continue;
            }
            passed_over.extend(cuda.err().map(|why| format!("CUDA cannot be used: {why}")));
        }
        if let Some(why) = &adapter.unusable {
            passed_over.push(format!("{name} cannot be used: {why}"));
            continue;
        }
        match try_gpu(Device::of(adapter)) {
            Ok(reason) => {
                passed_over.insert(0, reason);
                return (Device::of(adapter), passed_over.join("; "));
            }
            Err(why) => passed_over.push(format!("{name} {why}")),
        }
    }
    (Device::Cpu, if passed_over.is_empty() { "no GPU was found".to_owned() } else { passed_over.join("; ") })
}
