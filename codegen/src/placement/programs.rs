//! Moves each row program to the device that reads its results, cutting it up where they go different ways.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tensorweld_graph::{DType, Graph, NodeId};

use crate::{Fused, Step, Work};

/// Every step with its device, in an order of execution. `anchors` has the device of each step that is no row program.
pub(super) fn distribute(Fused { graph, steps, .. }: &Fused, anchors: &[usize]) -> Vec<(usize, Step)> {
    // One more stop, on the last device, reads the graph's outputs.
    let devices: Vec<usize> = anchors.iter().chain(anchors.last().or(Some(&0))).copied().collect();
    let mut stops = Stops { graph, steps: vec![Vec::new(); devices.len()], devices, readers: HashMap::new() };
    let mut stop = anchors.len();
    graph.outputs().iter().for_each(|&(_, id)| stops.read(id, stop));
    for step in steps.iter().rev() {
        if let Work::Rows(_) = step.work {
            stops.add_program(step);
        } else {
            stop -= 1;
            stops.add(step.clone(), stop);
        }
    }
    let stops = stops.devices.into_iter().zip(stops.steps);
    stops.flat_map(|(device, steps)| steps.into_iter().rev().map(move |step| (device, step))).collect()
}

/// A stop is an anchor's step with the programs in front of it. They are filled from the last step to the first.
struct Stops<'g> {
    graph: &'g Graph,
    devices: Vec<usize>,
    /// Last first.
    steps: Vec<Vec<Step>>,
    /// The stops that read each value.
    readers: HashMap<NodeId, BTreeSet<usize>>,
}

impl Stops<'_> {
    fn read(&mut self, id: NodeId, stop: usize) {
        self.readers.entry(id).or_default().insert(stop);
    }

    fn add(&mut self, step: Step, stop: usize) {
        step.reads.iter().for_each(|&id| self.read(id, stop));
        self.steps[stop].push(step);
    }

    /// The first stop on each device that reads a value, ascending.
    fn first_readers(&self, id: NodeId) -> Vec<usize> {
        let mut seen = BTreeSet::new();
        self.readers[&id].iter().copied().filter(|&stop| seen.insert(self.devices[stop])).collect()
    }

    fn add_program(&mut self, step: &Step) {
        let (graph, mut writes) = (self.graph, BTreeSet::from_iter(step.writes.iter().copied()));
        // Int8 has each backend's own layout, so a second device that reads it gets the floats and quantises them.
        for &id in step.writes.iter().filter(|&&id| matches!(graph[id].ty.dtype, DType::Int8 { .. })) {
            let (stops, floats) = (self.first_readers(id), graph.inputs(id)[0]);
            for &stop in &stops[1..] {
                self.add(Step::row_program(graph, &[id], vec![id]), stop);
            }
            if stops.len() > 1 && step.nodes.contains(&floats) {
                writes.insert(floats);
                self.read(floats, stops[0]);
            }
        }
        let mut by_device = BTreeMap::<usize, (usize, Vec<NodeId>)>::new();
        for id in writes {
            let stop = self.first_readers(id)[0];
            let (first, results) = by_device.entry(self.devices[stop]).or_insert((stop, Vec::new()));
            *first = stop.min(*first);
            results.push(id);
        }
        for (stop, results) in by_device.into_values() {
            self.add(Step::row_program(graph, &step.nodes, results), stop);
        }
    }
}
