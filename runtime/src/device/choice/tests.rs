use tensorweld_devices::Language;

use super::*;

const GB: u64 = 1_000_000_000;
const NO_DRIVER: &str = "there is no driver; install one";
const NO_NVRTC: &str = "NVRTC is missing; install it";

fn gpu(api: Api, kind: Kind, name: &str, gigabytes: u64) -> Adapter {
    let mut adapter = Adapter::imaginary(api, kind, name);
    (adapter.total_bytes, adapter.free_bytes) = (Some(gigabytes * GB), Some(gigabytes * GB));
    adapter
}

fn card(api: Api, gigabytes: u64) -> Adapter {
    let mut card = gpu(api, Kind::Discrete, "Card", gigabytes);
    card.vendor = Adapter::NVIDIA;
    card
}

fn without_nvrtc() -> Adapter {
    let mut card = card(Api::Cuda, 24);
    card.unusable = Some(NO_NVRTC.to_owned());
    card
}

fn software() -> Adapter {
    Adapter::imaginary(Api::Wgpu, Kind::Software, "Pipe")
}

fn place(device: Device, machine: &Machine, gigabytes: u64) -> Result<Placement> {
    Placement::for_loading(device, machine, |_| Ok(Demand { bytes: gigabytes * GB, context: 4096 }))
}

fn device_of(placement: &Placement) -> Device {
    match &placement.backend {
        Backend::Cpu => Device::Cpu,
        Backend::Gpu(adapter) => Device::of(adapter),
        other => panic!("{other:?} was chosen"),
    }
}

#[track_caller]
fn assert_auto(machine: &Machine, gigabytes: u64, want: Device, reasons: &[&str]) {
    let placement = place(Device::Auto, machine, gigabytes).unwrap();
    assert_eq!(device_of(&placement), want, "{:?}", placement.reason);
    let reason = placement.reason.unwrap();
    assert!(reasons.iter().all(|part| reason.contains(part)), "{reason:?} lacks one of {reasons:?}");
}

#[test]
fn auto_never_takes_software() {
    assert_auto(&Machine::with(Err(NO_DRIVER), Ok(vec![software()])), 1, Device::Cpu, &["no GPU was found"]);
    assert_auto(&Machine::with(Err(NO_DRIVER), Err(NO_DRIVER)), 1, Device::Cpu, &["no GPU was found"]);
}

#[test]
fn auto_takes_the_first_gpu_with_room_and_names_those_before_it() {
    let mut busy = card(Api::Cuda, 80);
    busy.free_bytes = Some(10 * GB);
    let others = vec![card(Api::Wgpu, 80), card(Api::Wgpu, 24), gpu(Api::Wgpu, Kind::Integrated, "Chip", 48)];
    let machine = Machine::with(Ok(vec![busy, card(Api::Cuda, 24)]), Ok(others));
    assert_auto(&machine, 8, Device::Cuda(0), &["needs 8.50 GB with 4096 tokens", "10.0 GB free"]);
    // The driver needs some room too.
    assert_auto(&machine, 10, Device::Cuda(1), &["24.0 GB free", "cuda:0 (Card, CUDA 13.0, sm_90) has too little"]);
    // The busy card has no more room through Vulkan, whatever that reports.
    assert_auto(&machine, 30, Device::Wgpu(2), &["cuda:0", "cuda:1"]);
    assert_auto(&machine, 60, Device::Cpu, &["cuda:0", "cuda:1", "wgpu:2 (Chip, Vulkan) has too little memory"]);
}

#[test]
fn auto_takes_vulkan_on_a_card_that_lacks_nvrtc() {
    for cuda in [Ok(vec![without_nvrtc()]), Err(NO_NVRTC)] {
        let machine = Machine::with(cuda, Ok(vec![card(Api::Wgpu, 24), software()]));
        assert_auto(&machine, 8, Device::Wgpu(0), &[NO_NVRTC]);
    }
}

#[test]
fn auto_keeps_off_cards_that_were_hidden_from_cuda() {
    for (cuda, want) in [(Err("no device"), Device::Cpu), (Ok(vec![without_nvrtc()]), Device::Wgpu(0))] {
        let mut machine = Machine::with(cuda, Ok(vec![card(Api::Wgpu, 24)]));
        machine.restricts_cuda = true;
        assert_auto(&machine, 8, want, &[if want == Device::Cpu { "CUDA_VISIBLE_DEVICES" } else { NO_NVRTC }]);
    }
}

#[test]
fn auto_counts_unified_memory_once() {
    // A Mac with 16 GB lets its GPU use 11.
    let machine = Machine::with(Err(NO_DRIVER), Ok(vec![gpu(Api::Wgpu, Kind::Integrated, "M2", 11)]));
    assert_auto(&machine, 10, Device::Wgpu(0), &["needs 10.5 GB", "11.0 GB free, shared with the CPU"]);
    assert_auto(&machine, 12, Device::Cpu, &["too little memory"]);
}

#[test]
fn auto_tries_a_gpu_that_does_not_tell_its_memory() {
    let machine = Machine::with(Err(NO_DRIVER), Ok(vec![Adapter::imaginary(Api::Wgpu, Kind::Discrete, "Card")]));
    assert_auto(&machine, 8, Device::Wgpu(0), &["does not tell its memory"]);
}

#[test]
fn a_gpu_without_kernels_for_the_model_is_passed_over_unless_it_was_named() {
    let machine = Machine::with(Ok(vec![card(Api::Cuda, 24)]), Err(NO_DRIVER));
    let place = |device| Placement::for_loading(device, &machine, |_| Err(Error::Model("no kernel".to_owned())));
    let placement = place(Device::Auto).unwrap();
    assert_eq!(device_of(&placement), Device::Cpu);
    assert!(placement.reason.unwrap().ends_with("cannot run this model: no kernel"));
    assert_eq!(place(Device::Cuda(0)).unwrap_err().to_string(), "no kernel");
}

#[test]
fn a_named_device_is_taken_or_is_an_error_with_the_remedy() {
    let machine = Machine::with(Ok(vec![card(Api::Cuda, 24), without_nvrtc()]), Ok(vec![software()]));
    for device in [Device::Cpu, Device::Cuda(0), Device::Wgpu(0)] {
        assert_eq!(device_of(&place(device, &machine, 24).unwrap()), device);
    }
    let bare = Machine::with(Err(NO_DRIVER), Err(NO_DRIVER));
    for (machine, device, parts) in [
        (&machine, Device::Cuda(0), ["needs 25.0 GB", "24.0 GB free; lower --context"]),
        (&machine, Device::Cuda(1), ["cannot use cuda:1", NO_NVRTC]),
        (&machine, Device::Wgpu(1), ["cannot use wgpu:1", "choose from wgpu:0 (Pipe, Vulkan)"]),
        (&bare, Device::Cuda(0), ["cannot use cuda:0", NO_DRIVER]),
    ] {
        let Err(Error::Device(message)) = place(device, machine, 25) else { panic!("{device} was not refused") };
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn inspection_needs_neither_room_nor_a_device() {
    let machine = Machine::with(Err(NO_DRIVER), Ok(vec![card(Api::Wgpu, 1)]));
    let inspect = |device| {
        let demand = |_| Ok(Demand { bytes: 8 * GB, context: 1 });
        Placement::for_inspection(device, &machine, demand).backend.gpu().unwrap()
    };
    assert_eq!(inspect(Device::Cuda(0)), (Target::typical(Language::Cuda), "cuda (a typical GPU)".to_owned()));
    assert_eq!(inspect(Device::Wgpu(0)).1, "wgpu:0 (Card, Vulkan)");
}
