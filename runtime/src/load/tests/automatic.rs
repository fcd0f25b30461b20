//! The choice of a device.

use super::*;

const NO_NVRTC: &str = "NVRTC is missing; install it";
/// Far more than the model needs.
const AMPLE: u64 = 1_000_000_000;
/// Enough for its weights and a short context, but not for 4,096 tokens.
const TIGHT: u64 = 20_000_000;

fn without_nvrtc() -> Adapter {
    let mut card = card(Api::Cuda, AMPLE);
    card.unusable = Some(NO_NVRTC.to_owned());
    card
}

fn software() -> Adapter {
    Adapter::imaginary(Api::Wgpu, AdapterKind::Software, "Pipe")
}

#[track_caller]
fn assert_auto(machine: &Machine, want: Device, reasons: &[&str]) {
    let placement = plan(DENSE, &on("auto"), machine, Purpose::Loading).unwrap();
    assert_eq!(placement.assignments[0].device, want, "{:?}", placement.reason);
    assert_mentions(&placement.reason.unwrap(), reasons);
}

#[test]
fn auto_never_takes_software() {
    assert_auto(&Machine::with(Err(NO_DRIVER), Ok(vec![software()])), Device::Cpu, &["no GPU was found"]);
    assert_auto(&Machine::with(Err(NO_DRIVER), Err(NO_DRIVER)), Device::Cpu, &["no GPU was found"]);
}

#[test]
fn auto_takes_the_first_gpu_with_room_and_names_those_before_it() {
    let machine = |second, chip| {
        let mut busy = card(Api::Cuda, AMPLE);
        busy.free_bytes = Some(TIGHT);
        let others = vec![
            card(Api::Wgpu, AMPLE),
            card(Api::Wgpu, second),
            gpu(Api::Wgpu, AdapterKind::Integrated, "Chip", chip),
        ];
        Machine::with(Ok(vec![busy, card(Api::Cuda, second)]), Ok(others))
    };
    let reasons =
        ["with 4096 tokens", "1.00 GB free", "cuda:0 (Card, CUDA 13.0, sm_90) has too little", "20.0 MB free"];
    assert_auto(&machine(AMPLE, AMPLE), Device::Cuda(1), &reasons);
    // The busy card has no more room through Vulkan, whatever that reports.
    assert_auto(&machine(TIGHT, AMPLE), Device::Wgpu(2), &["cuda:0", "cuda:1"]);
    assert_auto(
        &machine(TIGHT, TIGHT),
        Device::Cpu,
        &["cuda:0", "cuda:1", "wgpu:2 (Chip, Vulkan) has too little memory"],
    );
}

#[test]
fn auto_takes_vulkan_on_a_card_that_lacks_nvrtc() {
    for cuda in [Ok(vec![without_nvrtc()]), Err(NO_NVRTC)] {
        assert_auto(&Machine::with(cuda, Ok(vec![card(Api::Wgpu, AMPLE), software()])), Device::Wgpu(0), &[NO_NVRTC]);
    }
}

#[test]
fn auto_keeps_off_cards_that_were_hidden_from_cuda() {
    for (cuda, want) in [(Err("no device"), Device::Cpu), (Ok(vec![without_nvrtc()]), Device::Wgpu(0))] {
        let mut machine = Machine::with(cuda, Ok(vec![card(Api::Wgpu, AMPLE)]));
        machine.restricts_cuda = true;
        assert_auto(&machine, want, &[if want == Device::Cpu { "CUDA_VISIBLE_DEVICES" } else { NO_NVRTC }]);
    }
}

#[test]
fn auto_counts_unified_memory_once() {
    let mac = |share| {
        let mut mac = Machine::with(Err(NO_DRIVER), Ok(vec![gpu(Api::Wgpu, AdapterKind::Integrated, "M2", share)]));
        mac.memory = Some(crate::device::HostMemory { total: AMPLE, free: TIGHT });
        mac
    };
    assert_auto(&mac(2 * TIGHT), Device::Wgpu(0), &["40.0 MB free, shared with the CPU"]);
    // The two figures together would do.
    assert_auto(&mac(TIGHT), Device::Cpu, &["too little memory"]);
}

#[test]
fn auto_tries_a_gpu_that_does_not_tell_its_memory() {
    let machine = Machine::with(Err(NO_DRIVER), Ok(vec![Adapter::imaginary(Api::Wgpu, AdapterKind::Discrete, "Card")]));
    assert_auto(&machine, Device::Wgpu(0), &["does not tell its memory"]);
}

#[test]
fn a_gpu_that_cannot_run_the_model_is_passed_over_unless_it_was_named() {
    let mut narrow = card(Api::Cuda, AMPLE);
    narrow.target.buffer_bytes = 1024;
    let machine = Machine::with(Ok(vec![narrow]), Err(NO_DRIVER));
    assert_auto(&machine, Device::Cpu, &["cannot run this model"]);
    assert_mentions(&refusal(DENSE, &on("cuda"), &machine), &["buffers"]);
}

#[test]
fn a_named_device_is_taken_or_is_an_error_with_the_remedy() {
    let machine = Machine::with(Ok(vec![card(Api::Cuda, TIGHT), without_nvrtc()]), Ok(vec![software()]));
    for name in ["cpu", "cuda:0", "wgpu:0"] {
        assert_eq!(plan(DENSE, &on(name), &machine, Purpose::Loading).unwrap().assignments[0].device.to_string(), name);
    }
    let bare = Machine::with(Err(NO_DRIVER), Err(NO_DRIVER));
    for (machine, devices, parts) in [
        (&machine, "cuda:0,cuda:1", ["cannot use cuda:1", NO_NVRTC]),
        (&machine, "wgpu:1", ["cannot use wgpu:1", "choose from wgpu:0 (Pipe, Vulkan)"]),
        (&bare, "cuda", ["cannot use cuda:0", NO_DRIVER]),
        (&bare, "cpu,auto", ["auto cannot be one of several", "list cpu"]),
        (&bare, "cpu,cpu,cpu,cpu,cpu", ["5 devices", "3 layers"]),
    ] {
        assert_mentions(&refusal(DENSE, &on(devices), machine), &parts);
    }
}

#[test]
fn inspection_needs_neither_room_nor_a_device() {
    let machine = Machine::with(Err(NO_DRIVER), Ok(vec![card(Api::Wgpu, 1000)]));
    let placement = plan(DENSE, &on("cuda:2,wgpu"), &machine, Purpose::Inspection).unwrap();
    assert_eq!(placement.label(), "cuda:2 (a typical GPU) + wgpu:0 (Card, Vulkan)");
    assert_mentions(&placement.refusal.unwrap(), &["the GPU has 1.00 kB free"]);
}
