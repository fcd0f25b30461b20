//! What an executor needs to run the steps that pass rows between ranks.

use std::sync::Arc;

use tensorweld_graph::{Graph, NodeId};
use tensorweld_ops::{ReceiveFromRank, SendToRanks};

use crate::{Result, Step, Work};

/// Moves bytes between one rank and the others. Messages with the same sender and tag arrive in their order.
///
/// Once any rank has failed, every call fails, with a message that names that rank.
pub trait Link: Send + Sync {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn ranks(&self) -> usize;

    /// Sends a copy of `bytes`, without waiting for the receiver.
    fn send(&self, rank: usize, tag: usize, bytes: &[u8]) -> Result<()>;

    /// Waits for a message, which must be as long as `bytes`.
    fn receive(&self, rank: usize, tag: usize, bytes: &mut [u8]) -> Result<()>;

    /// Calls `listener`, from any thread, once a rank has failed. It can then break off what would wait for ever.
    fn on_failure(&self, listener: Box<dyn FnOnce() + Send>);
}

/// What a backend needs to load one rank's part of a model.
#[derive(Clone, Copy)]
pub struct RankSettings<'a> {
    /// The link to the other ranks.
    pub link: &'a Arc<dyn Link>,
    /// Whether every rank is one NVIDIA card, and they all reach each message together.
    pub suits_nccl: bool,
}

/// A step that passes rows between ranks.
#[derive(Debug, Clone, Copy)]
pub enum Message<'g> {
    /// It sends the rows of this node.
    Send(&'g SendToRanks, NodeId),
    /// It receives the rows of this node.
    Receive(&'g ReceiveFromRank, NodeId),
}

impl<'g> Message<'g> {
    /// The message that a step is, if it is one.
    pub fn of(graph: &'g Graph, step: &Step) -> Option<Self> {
        let Work::Anchor(id) = step.work else { return None };
        let op = &graph[id].op;
        let send = op.anchor().map(|send| Self::Send(send, step.reads[0]));
        send.or_else(|| op.anchor().map(|receive| Self::Receive(receive, id)))
    }

    /// Sends `bytes`, which are the node's rows, or fills them with what arrives.
    pub fn pass(self, link: Option<&dyn Link>, bytes: &mut [u8]) -> Result<()> {
        let link =
            link.ok_or_else(|| tensorweld_graph::Error("a rank's part of a model cannot run alone".to_owned()))?;
        match self {
            Self::Send(send, _) => send.ranks.iter().try_for_each(|&rank| link.send(rank, send.tag, bytes)),
            Self::Receive(receive, _) => link.receive(receive.rank, receive.tag, bytes),
        }
    }

    /// The node whose rows it moves.
    pub fn node(self) -> NodeId {
        let (Self::Send(_, id) | Self::Receive(_, id)) = self;
        id
    }

    /// The tag, which the send and the receives of one all-gather share.
    pub fn tag(self) -> usize {
        match self {
            Self::Send(send, _) => send.tag,
            Self::Receive(receive, _) => receive.tag,
        }
    }

    /// The ranks at its other end.
    pub fn peers(self) -> &'g [usize] {
        match self {
            Self::Send(send, _) => &send.ranks,
            Self::Receive(receive, _) => std::slice::from_ref(&receive.rank),
        }
    }
}
