//! What a route needs to read a request: the model that it names, and the server.

use std::sync::Arc;

use tensorweld_runtime::{GenerateOptions, Model, Tokenizer};

use crate::api_error::{ApiError, Result};
use crate::models::{Lease, Listing};
use crate::state::State;

/// The model that a request is for. It stays in memory while this exists.
pub struct Target {
    pub state: Arc<State>,
    /// The model id to answer with.
    pub name: String,
    /// The adapter that the request has chosen by that id.
    pub adapter: Option<String>,
    index: usize,
    lease: Lease,
}

impl Target {
    /// The target of a listing whose model needs no wait.
    pub fn at_once(state: &Arc<State>, listing: &Listing) -> Option<Self> {
        state.models.try_lease(listing.model).map(|lease| Self::new(state, listing, lease))
    }

    /// Waits for a listing's model to be loaded.
    pub async fn when_loaded(state: &Arc<State>, listing: &Listing) -> Result<Self> {
        let lease = state.unless_stopping(state.models.lease(listing.model)).await?;
        Ok(Self::new(state, listing, lease))
    }

    fn new(state: &Arc<State>, listing: &Listing, lease: Lease) -> Self {
        let adapter = listing.is_adapter.then(|| listing.name.clone());
        Self { state: state.clone(), name: listing.name.clone(), adapter, index: listing.model, lease }
    }

    pub fn model(&self) -> &Model {
        &self.lease.model
    }

    /// Refuses an embedding model or a reranker, before a request for a reply meets a fault that says less.
    pub fn check_generates(&self) -> Result<()> {
        if self.model().generates() {
            return Ok(());
        }
        let route = if self.model().embedding_size().is_some() { "/v1/embeddings" } else { "/v1/rerank" };
        Err(ApiError::invalid(format!("the model {} cannot generate; it serves {route}", self.name))
            .with_param("model"))
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.model().file().tokenizer().cloned().map_err(|error| ApiError::from_model(&error, "model"))
    }

    /// The options that apply where a request does not set its own.
    pub fn defaults(&self) -> GenerateOptions {
        let mut options = self.state.settings.defaults.clone();
        options.sampling = Some(self.state.models.specs[self.index].sampling.clone());
        options.adapter = self.adapter.clone();
        options
    }
}
