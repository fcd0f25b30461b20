//! Connects one rank's GPU to the other ranks of a sharded model.

use std::sync::Arc;

use tensorweld_codegen::{Link, RankSettings, Result};
use tensorweld_driver::{Driver, Peers};

use crate::compiled::{Compiled, MAX_GRAPH_TOKENS};
use crate::device_error;

/// The tag of the messages at load. No message of a forward pass is under way then.
const SETUP_TAG: usize = 0;

/// How a rank's GPU reaches the other ranks.
#[derive(Default)]
pub(super) struct RankLinks {
    /// `None` if the model has one rank.
    pub host: Option<Arc<dyn Link>>,
    /// Whether the driver copies from GPU to GPU.
    pub is_direct: bool,
    /// Whether such copies must stay out of CUDA graphs. A graph copies all the rows of its bucket, so every rank must
    /// have the same buckets.
    pub forbids_graphs: bool,
    /// The host's copy of the rows that are passing through it.
    pub staging: Vec<u8>,
}

impl RankLinks {
    /// Connects the GPUs if they can be. Every rank calls this together.
    pub fn connect(driver: &mut dyn Driver, compiled: &Compiled, rank: Option<RankSettings<'_>>) -> Result<Self> {
        let mut links = Self { host: rank.map(|rank| rank.link.clone()), ..Self::default() };
        let Some(RankSettings { link, suits_nccl: true }) = rank else { return Ok(links) };
        let peers = LinkedPeers(&**link);
        match driver.connect(&peers) {
            Err(tensorweld_driver::Error::Unavailable(why)) => {
                tracing::warn!("rank {} sends through the host, which is slower, for want of NCCL: {why}", link.rank());
                return Ok(links);
            }
            outcome => outcome.map_err(device_error)?,
        }
        let buckets = compiled.buckets.iter().map(|bucket| bucket.plan.bucket);
        let mut outputs_by_tokens = [0u32; MAX_GRAPH_TOKENS + 1];
        for bucket in buckets.filter(|bucket| bucket.tokens <= MAX_GRAPH_TOKENS) {
            outputs_by_tokens[bucket.tokens] += bucket.outputs as u32;
        }
        let all = peers.all_gather(bytemuck::cast_slice(&outputs_by_tokens)).map_err(device_error)?;
        links.is_direct = true;
        links.forbids_graphs = all.iter().any(|buckets| *buckets != all[0]);
        if link.rank() == 0 {
            let graphs =
                if links.forbids_graphs { "outside CUDA graphs; set --parallel" } else { "inside CUDA graphs" };
            tracing::info!("the ranks' GPUs exchange rows through NCCL, {graphs}");
        }
        Ok(links)
    }
}

/// The other ranks, for the driver.
struct LinkedPeers<'a>(&'a dyn Link);

impl Peers for LinkedPeers<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn all_gather(&self, own: &[u8]) -> tensorweld_driver::Result<Vec<Vec<u8>>> {
        let link = self.0;
        let mut all = vec![own.to_vec(); link.ranks()];
        let mut others = (0..link.ranks()).filter(|&rank| rank != link.rank());
        let sent = others.clone().try_for_each(|rank| link.send(rank, SETUP_TAG, own));
        let received = sent.and_then(|()| others.try_for_each(|rank| link.receive(rank, SETUP_TAG, &mut all[rank])));
        received.map(|()| all).map_err(|why| tensorweld_driver::Error::Lost(why.to_string()))
    }

    fn on_failure(&self, listener: Box<dyn FnOnce() + Send>) {
        self.0.on_failure(listener);
    }
}
