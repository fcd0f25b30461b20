//! The interface of a source of draft tokens.

use tensorweld_graph::MAX_DRAFT_TOKENS;

use crate::Result;
use crate::kv_cache::Sequence;
use crate::request::RequestId;
use crate::runner::ModelRunner;
use crate::sampling::SamplerState;

/// For each token of a draft, the chance that it is accepted if those before it are.
pub(crate) type AcceptanceRates = [f64; MAX_DRAFT_TOKENS];

/// A reply to draft for.
pub(crate) struct DraftJob<'a> {
    pub id: RequestId,
    /// The model's state, which covers all of the request's tokens but the last.
    pub sequence: &'a Sequence,
    /// The request's tokens. A drafter pushes its draft tokens here, and may sample with these parameters.
    pub sampler: &'a mut SamplerState,
    /// The length that the tokens may reach with the draft. The sequence has room for that.
    pub max_len: usize,
}

/// A source of draft tokens.
pub(crate) trait Drafter: Send {
    /// Predicts how a draft after these tokens would fare. It is asked before every forward pass, so it must be cheap.
    fn predict_acceptance(&mut self, id: RequestId, tokens: &[u32]) -> AcceptanceRates;

    /// Appends to each job's tokens as many draft tokens as it has, up to the job's limit. `runner` is the target
    /// model.
    fn draft(&mut self, runner: &mut ModelRunner, jobs: &mut [DraftJob<'_>]) -> Result<()>;

    /// The number of tokens that it always drafts at once, however few are wanted, if it works in blocks.
    fn block_len(&self) -> Option<usize> {
        None
    }

    /// Hears how many tokens of one of its drafts were accepted.
    fn record_verification(&mut self, _drafted: usize, _accepted: usize) {}

    /// Drops what it holds for a request that has ended.
    fn forget(&mut self, _id: RequestId) {}
}
