mod automatic;
mod batch_invariance;
mod experts;
mod memory;

use std::path::Path;

use tensorweld_codegen::Memory;
use tensorweld_driver::{Adapter, AdapterKind, Api};
use tensorweld_formats::Checkpoint;

use super::*;
use crate::device::{HostMemory, Machine};
use crate::{Device, ExpertStreaming, LoadOptions, Result};

const NO_DRIVER: &str = "there is no driver; install one";
const DENSE: &str = "bonsai2-pq2_0.gguf";
/// Four layers, of which the last three have experts.
const SPARSE: &str = "glm-dsa.gguf";

fn gpu(api: Api, kind: AdapterKind, name: &str, bytes: u64) -> Adapter {
    let mut adapter = Adapter::imaginary(api, kind, name);
    adapter.total_bytes = Some(bytes);
    adapter.free_bytes = Some(bytes);
    adapter
}

fn card(api: Api, bytes: u64) -> Adapter {
    let mut card = gpu(api, AdapterKind::Discrete, "Card", bytes);
    card.vendor = Adapter::NVIDIA;
    card
}

fn on(devices: &str) -> LoadOptions {
    let devices = devices.split(',').map(|name| name.parse().unwrap()).collect();
    LoadOptions { devices, batch: Some(16), threads: Some(1), no_drafts: true, ..LoadOptions::default() }
}

fn plan(name: &str, options: &LoadOptions, machine: &Machine, purpose: Purpose) -> Result<Placement> {
    let checkpoint =
        Checkpoint::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models").join(name))?;
    let spec = ModelSpec::new(&checkpoint, options)?;
    match purpose {
        Purpose::Loading => Placement::for_loading(&spec, options, machine),
        Purpose::Inspection => Placement::for_inspection(&spec, options, machine),
    }
}

const MB: u64 = 1_000_000;

fn with_cards(sizes: &[u64], host: u64) -> Machine {
    let mut machine = Machine::with(Ok(sizes.iter().map(|&size| card(Api::Cuda, size)).collect()), Err(NO_DRIVER));
    machine.memory = Some(HostMemory { total: 2 * host, free: host });
    machine
}

fn load(options: &LoadOptions, machine: &Machine) -> Placement {
    plan(SPARSE, options, machine, Purpose::Loading).unwrap()
}

fn work(placement: &Placement) -> Vec<String> {
    placement.devices().map(|assignment| format!("{}: {}", assignment.device, assignment.describe_work())).collect()
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}

#[track_caller]
fn refusal(name: &str, options: &LoadOptions, machine: &Machine) -> String {
    plan(name, options, machine, Purpose::Loading).err().expect("it was not refused").to_string()
}
