//! The calls that rank 0 makes on the other ranks' executors, and how those ranks carry them out.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use tensorweld_codegen::{Error, Executor, Result, StateItem};
use tensorweld_graph::Batch;

use super::communicator::{Communicator, out_of_step};

/// A call of an [`Executor`]. Bulk data follows as a message of its own.
#[derive(Serialize, Deserialize)]
pub(super) enum Command<'a> {
    /// The reply is `None`, or why the rank has no room.
    Reserve {
        slots: usize,
        pages: usize,
    },
    /// The batch's vectors follow, if it has any.
    Run(Cow<'a, Batch>),
    CopyState {
        from: StateItem,
        to: usize,
    },
    /// The reply is the state's bytes.
    ReadState(StateItem),
    /// The state's bytes follow.
    WriteState(StateItem),
    /// The executor is no longer needed.
    Unload,
}

/// Carries out rank 0's commands until it unloads the model.
pub(crate) fn obey(communicator: &Communicator, executor: &mut dyn Executor) -> Result<()> {
    loop {
        match communicator.receive_value(0)? {
            Command::Reserve { slots, pages } => match executor.reserve(slots, pages) {
                Err(lost @ Error::Lost(_)) => return Err(lost),
                outcome => communicator.send_value(0, &outcome.err().map(|refusal| refusal.to_string()))?,
            },
            Command::Run(batch) => {
                let mut batch = batch.into_owned();
                let has_vectors = batch.has_vectors();
                let vectors: &mut [u8] = bytemuck::cast_slice_mut(batch.restore_vectors());
                if has_vectors {
                    let bytes = communicator.receive_bytes(0)?;
                    (bytes.len() == vectors.len())
                        .then(|| vectors.copy_from_slice(&bytes))
                        .ok_or_else(|| out_of_step(0))?;
                }
                executor.run(&batch)?;
                // A GPU tells of a failure only when it is waited for, and rank 0 would wait for this one for ever.
                executor.finish()?;
            }
            Command::CopyState { from, to } => executor.copy_state(from, to)?,
            Command::ReadState(item) => {
                let mut bytes = Vec::new();
                executor.read_state(item, &mut bytes)?;
                communicator.send_bytes(0, &bytes)?;
            }
            Command::WriteState(item) => executor.write_state(item, &mut &communicator.receive_bytes(0)?[..])?,
            Command::Unload => return Ok(()),
        }
    }
}
