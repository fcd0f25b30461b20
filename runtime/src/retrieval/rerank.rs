//! The relevance of documents to a query.

use tensorweld_models::{Pooler, Pooling, Purpose};

use super::Pending;
use crate::scheduler::{PoolingRequest, Readout};
use crate::{Error, Model, Result};

/// How to score documents.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RerankOptions {
    /// Whether a score is the sigmoid of the model's logit, and so from 0 to 1. The default is the publisher's choice.
    pub sigmoid: Option<bool>,
    /// Cuts the end off a text that is too long for the model, which is otherwise an error.
    pub truncate: bool,
    /// Cuts the query and each document to this many tokens together, special ones included.
    pub max_tokens: Option<usize>,
    /// What Qwen3-Reranker is to look for. The default asks for passages that answer a web search.
    pub instruction: Option<String>,
    /// The [name](crate::adapter_name) of one of the model's [adapters](crate::LoadOptions::adapters), to act on these
    /// documents.
    pub adapter: Option<String>,
}

/// The scores of some documents.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ranking {
    /// One score for each document, in their order. A higher one is more relevant.
    pub scores: Vec<f32>,
    /// The number of tokens in all inputs, each of which has the query.
    pub tokens: usize,
}

impl Ranking {
    /// The documents' indices, best first. Of equal ones, the earlier comes first.
    pub fn order(&self) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.scores.len());
        order.sort_by(|&a, &b| self.scores[b].total_cmp(&self.scores[a]));
        order
    }
}

impl Model {
    /// Starts to score each document's relevance to a query. Each score is the one that its document would get alone.
    ///
    /// The model must have a classifier, or be a Qwen3 that can say "yes" or "no", as Qwen3-Reranker is. If a document
    /// cannot be used, none is, and the error is [`Error::Input`].
    pub fn rerank(
        &self,
        query: &str,
        documents: &[impl AsRef<str> + Sync],
        options: &RerankOptions,
    ) -> Result<Pending<Ranking>> {
        let is_asked = self.family == "qwen3";
        let (framer, limit) = self.framer(options.truncate, options.max_tokens)?;
        let (pooling, readout, has_sigmoid) = match self.pooler.as_deref() {
            Some(&Pooler { pooling, purpose: Purpose::Relevance { has_sigmoid } })
                if is_asked || self.is_bidirectional =>
            {
                (pooling, Readout::Leading(1), has_sigmoid)
            }
            None if is_asked => (Pooling::Last, Readout::Difference(framer.answers()?), true),
            _ => return Err(self.cannot("rerank")),
        };
        if let Readout::Difference(answers) = &readout {
            Error::check_known(answers, self.vocabulary())?;
        }

        let instruction = options.instruction.as_deref();
        let inputs = if is_asked {
            self.frame_all(documents, limit, |document| Ok(framer.question(instruction, query, document.as_ref())?))?
        } else if instruction.is_some() {
            return Err(Error::InvalidOption(format!("a {} reranker takes no instruction", self.family)));
        } else {
            let query = framer.query(query)?;
            self.frame_all(documents, limit, |document| Ok(framer.pair(&query, document.as_ref())?))?
        };
        let has_sigmoid = options.sigmoid.unwrap_or(has_sigmoid);
        let adapter = self.adapters.choose(options.adapter.as_deref())?.index;
        self.start_pooling(PoolingRequest { inputs, pooling, readout, adapter }, move |rows, tokens| {
            let score = |logit: f32| if has_sigmoid { (1.0 + (-f64::from(logit)).exp()).recip() as f32 } else { logit };
            Ranking { scores: rows.iter().map(|row| score(row[0])).collect(), tokens }
        })
    }
}
