//! Dumps as text.

use std::fmt;

use tensorweld_graph::Graph;

use super::listing::definition;
use super::steps::{DeviceSummary, GpuSummary, StepRecord, Steps};
use crate::Bucket;

/// Displays a graph with one node to a line.
pub struct GraphText<'a>(pub &'a Graph);

impl fmt::Display for GraphText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(graph) = self;
        for id in graph.ids() {
            writeln!(f, "{}", definition(graph, id))?;
        }
        for (name, id) in graph.outputs() {
            writeln!(f, "output {name} = {}", graph[*id].name)?;
        }
        Ok(())
    }
}

impl Steps {
    /// Writes the lines that head a dump: its size, its bucket and its devices.
    pub(super) fn summary(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let arena =
            |bytes: Option<usize>| bytes.map(|bytes| format!(", in an arena of {bytes} bytes")).unwrap_or_default();
        write!(f, "{} steps", self.steps.len())?;
        if let Some(Bucket { tokens, outputs }) = self.bucket {
            write!(f, " for tokens ≤ {tokens} and outputs ≤ {outputs}")?;
        }
        f.write_str(&arena(self.arena_bytes))?;
        for (index, DeviceSummary { name, arena_bytes, launches }) in self.devices.iter().enumerate() {
            write!(f, "\ndevice {index}: {name}")?;
            if let Some(launches) = launches {
                write!(f, ", {launches} launches")?;
            }
            f.write_str(&arena(*arena_bytes))?;
        }
        if let Some(GpuSummary { device, launches, max_launches_per_layer }) = &self.gpu {
            write!(f, "\n{launches} launches, at most {max_launches_per_layer} per layer, on {device}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summary(f)?;
        for (index, step) in self.steps.iter().enumerate() {
            write!(f, "\n\nstep {index}: {step}")?;
        }
        writeln!(f)
    }
}

impl fmt::Display for StepRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.op, self.name)?;
        if self.drafting {
            f.write_str("\n  only when drafting")?;
        }
        if let Some(device) = self.device {
            write!(f, "\n  on device {device}")?;
        }
        if let Some(kernel) = &self.kernel {
            write!(f, "\n  kernel {kernel}")?;
        }
        for launch in self.launches.iter().flatten() {
            write!(f, "\n  launch {launch}")?;
        }
        for definition in &self.fused {
            write!(f, "\n    {definition}")?;
        }
        for reason in &self.stopped {
            write!(f, "\n  ends: {reason}")?;
        }
        if self.op == "send" {
            for name in &self.reads {
                write!(f, "\n  sends {name}")?;
            }
        }
        for written in &self.writes {
            write!(f, "\n  writes {}", written.name)?;
            if let Some([start, end]) = written.bytes {
                write!(f, " to bytes {start}..{end}")?;
            }
        }
        Ok(())
    }
}
