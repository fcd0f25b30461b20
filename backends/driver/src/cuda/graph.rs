//! A recording's work, queued piece by piece or as a CUDA graph. Everything here needs the context to be current.
#![allow(unsafe_code)]

use std::{ptr, slice};

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::sys::{CUgraph, CUgraphEdgeData, CUgraphExec, CUgraphNode, CUstreamCaptureStatus};

use super::api::{self, Owned, check, error};
use super::launch::Launch;
use super::nccl::{Communicator, DeviceCopy};
use super::stream::Stream;
use crate::{Error, Result};

const GRAPH: &str = "a graph of launches";
/// An edge for programmatic dependent launch: the second kernel starts once every cube of the first allows it.
const PROGRAMMATIC_EDGE: CUgraphEdgeData = CUgraphEdgeData { from_port: 1, to_port: 0, type_: 1, reserved: [0; 5] };
/// The flag by which nodes replace those that the next captured work depends on.
const SET_DEPENDENCIES: u32 = 1;

/// Launches, and then any copies to and from other ranks.
pub(super) struct Stretch {
    pub launches: Vec<Launch>,
    pub copies: Vec<DeviceCopy>,
}

/// Where work is queued.
#[derive(Clone, Copy)]
pub(super) struct Queue<'a> {
    pub stream: &'a Stream,
    pub communicator: Option<&'a Communicator>,
}

impl Queue<'_> {
    /// Queues all the work for these row counts, with no graph.
    pub fn enqueue(self, stretches: &[Stretch], rows: [u32; 2]) -> Result<()> {
        stretches.iter().try_for_each(|Stretch { launches, copies }| {
            launches.iter().try_for_each(|launch| launch.enqueue(self.stream, rows))?;
            self.exchange(copies, rows)
        })
    }

    fn exchange(self, copies: &[DeviceCopy], rows: [u32; 2]) -> Result<()> {
        match self.communicator {
            _ if copies.is_empty() => Ok(()),
            Some(communicator) => communicator.exchange(copies, self.stream, rows),
            None => Err(Error::Refused("a recording has copies to other ranks, but none is connected".to_owned())),
        }
    }
}

/// A CUDA graph: a chain of launches and copies for fixed row counts, which one call queues.
pub(super) struct Graph {
    executable: Owned<CUgraphExec>,
    rows: [u32; 2],
}

impl Graph {
    /// Builds the graph, or returns `None` if there is nothing to launch.
    ///
    /// Kernels are added node by node, which lets them overlap. NCCL can add its copies only to a stream that is being
    /// captured, so a graph with copies is that of a capture.
    pub fn new(
        stretches: &[Stretch],
        rows: [u32; 2],
        has_dependent_launch: bool,
        queue: Queue<'_>,
    ) -> Result<Option<Self>> {
        let chain = Chain { rows, has_dependent_launch };
        let graph = match stretches {
            [Stretch { launches, copies }] if copies.is_empty() => {
                // SAFETY: The second function destroys what the first creates.
                let graph = unsafe { Owned::new(|graph| api::cuGraphCreate(graph, 0), api::cuGraphDestroy) };
                let graph = graph.map_err(|failure| error(failure, GRAPH, 0))?;
                if chain.add(graph.get(), launches, &[])?.is_none() {
                    return Ok(None);
                }
                graph
            }
            _ => chain.capture(stretches, queue)?,
        };

        // SAFETY: The second function destroys what the first creates, which does not need the graph afterwards.
        let executable = unsafe {
            Owned::new(
                |executable| api::cuGraphInstantiateWithFlags(executable, graph.get(), 0),
                api::cuGraphExecDestroy,
            )
        };
        let executable = executable.map_err(|failure| error(failure, GRAPH, 0))?;
        // SAFETY: Both are live. The first launch would otherwise allocate the graph's memory on the device.
        check(unsafe { api::cuGraphUpload(executable.get(), queue.stream.handle()) }, GRAPH)?;
        Ok(Some(Self { executable, rows }))
    }

    /// Whether the graph launches enough cubes for these row counts.
    pub fn covers(&self, rows: [u32; 2]) -> bool {
        rows[0] <= self.rows[0] && rows[1] <= self.rows[1]
    }

    /// Queues the whole graph.
    pub fn enqueue(&self, stream: &Stream) -> Result<()> {
        // SAFETY: Both are live, as are the kernels and buffers of its launches.
        check(unsafe { api::cuGraphLaunch(self.executable.get(), stream.handle()) }, GRAPH)
    }
}

/// How launches are added to a graph.
#[derive(Clone, Copy)]
struct Chain {
    rows: [u32; 2],
    has_dependent_launch: bool,
}

impl Chain {
    /// Adds launches one after another, the first of them after the nodes `first_after`. Returns the last one's node.
    fn add(self, graph: CUgraph, launches: &[Launch], first_after: &[CUgraphNode]) -> Result<Option<CUgraphNode>> {
        let mut last = None;
        for launch in launches {
            let Some(parameters) = launch.node(self.rows) else { continue };
            let overlapped = last.filter(|_| self.has_dependent_launch && launch.starts_early());
            let after = match &last {
                _ if overlapped.is_some() => &[],
                Some(node) => slice::from_ref(node),
                None => first_after,
            };
            let dependencies = if after.is_empty() { ptr::null() } else { after.as_ptr() };
            let mut node = ptr::null_mut();
            // SAFETY: The dependencies are nodes of this graph, and the arguments are copied during the call.
            let result =
                unsafe { api::cuGraphAddKernelNode_v2(&mut node, graph, dependencies, after.len(), &parameters) };
            check(result, &launch.purpose)?;
            if let Some(earlier) = overlapped {
                // SAFETY: The driver has the function, and each of the three lists has one entry.
                check(unsafe { api::cuGraphAddDependencies_v2(graph, &earlier, &node, &PROGRAMMATIC_EDGE, 1) }, GRAPH)?;
            }
            last = Some(node);
        }
        Ok(last)
    }

    /// Captures the stream while NCCL queues its copies, and adds the launches to the capture's graph between them.
    fn capture(self, stretches: &[Stretch], queue: Queue<'_>) -> Result<Owned<CUgraph>> {
        let stream = queue.stream.handle();
        let add = |Stretch { launches, copies }: &Stretch| {
            let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
            let mut graph = ptr::null_mut();
            let mut leaves = ptr::null();
            let mut count = 0;
            // SAFETY: The driver has the function. It lends a list of `count` nodes, which is copied at once.
            let leaves = unsafe {
                let mut edges = ptr::null();
                let result = api::cuStreamGetCaptureInfo_v3(
                    stream,
                    &mut status,
                    &mut 0,
                    &mut graph,
                    &mut leaves,
                    &mut edges,
                    &mut count,
                );
                check(result, GRAPH)?;
                if count == 0 { Vec::new() } else { slice::from_raw_parts(leaves, count).to_vec() }
            };
            if let Some(mut last) = self.add(graph, launches, &leaves)? {
                // SAFETY: The driver has the function, and the list has one node of the capture's graph.
                let result = unsafe {
                    api::cuStreamUpdateCaptureDependencies_v2(stream, &mut last, ptr::null(), 1, SET_DEPENDENCIES)
                };
                check(result, GRAPH)?;
            }
            queue.exchange(copies, self.rows)
        };
        // SAFETY: The stream is live. This mode forbids nothing to other threads.
        check(unsafe { api::cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL) }, GRAPH)?;
        let added = stretches.iter().try_for_each(add);
        // SAFETY: The second function destroys the graph that the first hands over.
        let graph = unsafe { Owned::new(|graph| api::cuStreamEndCapture(stream, graph), api::cuGraphDestroy) };
        added.and(graph.map_err(|failure| error(failure, GRAPH, 0)))
    }
}
