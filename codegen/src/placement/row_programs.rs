//! Moves each row program to the device that reads its results, and cuts it up if several devices do.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tensorweld_graph::{DType, Graph, NodeId};

use super::schedule::PlacedStep;
use crate::{Fused, Step, Work};

/// Returns every step with its device, in an order of execution. `anchor_devices` has the device of each step that is
/// not a row program.
pub(super) fn distribute(fused: &Fused, anchor_devices: &[usize]) -> Vec<PlacedStep> {
    let graph = &fused.graph;
    // One more group, on the last device, has no anchor and reads the graph's outputs.
    let last_device = anchor_devices.last().copied().unwrap_or(0);
    let devices = [anchor_devices, &[last_device]].concat();
    let mut groups = Groups { graph, steps: vec![Vec::new(); devices.len()], devices, readers: HashMap::new() };
    let mut group = anchor_devices.len();
    for &(_, id) in graph.outputs() {
        groups.note_reader(id, group);
    }
    for step in fused.steps.iter().rev() {
        if let Work::Rows(_) = step.work {
            groups.add_program(step);
        } else {
            group -= 1;
            groups.add(step.clone(), group);
        }
    }
    let groups = groups.devices.into_iter().zip(groups.steps);
    groups.flat_map(|(device, steps)| steps.into_iter().rev().map(move |step| PlacedStep { device, step })).collect()
}

/// A group is an anchor's step with the row programs in front of it. Groups are filled from the last step to the first,
/// so that a value's readers are known before its writer is placed.
struct Groups<'g> {
    graph: &'g Graph,
    /// The device of each group.
    devices: Vec<usize>,
    /// The steps of each group, last first.
    steps: Vec<Vec<Step>>,
    /// The groups that read each value.
    readers: HashMap<NodeId, BTreeSet<usize>>,
}

/// The results of a row program that one device reads first.
struct DeviceResults {
    /// The earliest group on the device that reads one of them.
    group: usize,
    results: Vec<NodeId>,
}

impl Groups<'_> {
    fn note_reader(&mut self, id: NodeId, group: usize) {
        self.readers.entry(id).or_default().insert(group);
    }

    fn add(&mut self, step: Step, group: usize) {
        for &id in &step.reads {
            self.note_reader(id, group);
        }
        self.steps[group].push(step);
    }

    /// The first group on each device that reads a value, ascending.
    fn first_readers(&self, id: NodeId) -> Vec<usize> {
        let mut devices = BTreeSet::new();
        self.readers[&id].iter().copied().filter(|&group| devices.insert(self.devices[group])).collect()
    }

    fn add_program(&mut self, step: &Step) {
        let graph = self.graph;
        let mut writes = BTreeSet::from_iter(step.writes.iter().copied());
        // Int8 has each backend's own layout, so a second device that reads it gets the floats and quantises them.
        for &id in step.writes.iter().filter(|&&id| matches!(graph[id].ty.dtype, DType::Int8 { .. })) {
            let readers = self.first_readers(id);
            let floats = graph.inputs(id)[0];
            for &group in &readers[1..] {
                self.add(Step::row_program(graph, &[id], vec![id]), group);
            }
            if readers.len() > 1 && step.nodes.contains(&floats) {
                writes.insert(floats);
                self.note_reader(floats, readers[0]);
            }
        }
        let mut by_device = BTreeMap::new();
        for id in writes {
            let group = self.first_readers(id)[0];
            let own = by_device.entry(self.devices[group]).or_insert(DeviceResults { group, results: Vec::new() });
            own.group = own.group.min(group);
            own.results.push(id);
        }
        for DeviceResults { group, results } in by_device.into_values() {
            self.add(Step::row_program(graph, &step.nodes, results), group);
        }
    }
}
