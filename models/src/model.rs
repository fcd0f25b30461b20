//! A model that has been built from its file.

use tensorweld_formats::TensorInfo;
use tensorweld_graph::{EntryId, Graph};
use tensorweld_ops::Attend;

use crate::{DFlash, DRAFT_LOGITS, POOLER_INPUT, Pooler};

/// The name of the graph output that holds the logits, as `[outputs, vocab_size]`.
pub const LOGITS: &str = "logits";

/// A model's graph, and what else the runtime must know to run it.
#[derive(Debug)]
pub struct Model {
    /// The name of the model's family.
    pub family: &'static str,
    /// The graph, whose main entry point goes from token ids to its [output](Self::output).
    pub graph: Graph,
    /// The maximum number of tokens in a sequence, according to the file.
    pub context_length: usize,
    /// The number of valid token ids, which is also the number of logits in a row.
    pub vocabulary: usize,
    /// The number of decoder layers, without the MTP head.
    pub layers: usize,
    /// The settings of the DFlash drafter, if that is what the draft entry point runs.
    pub dflash: Option<DFlash>,
    /// Whether the context that the model was built for made LongRoPE take its long table.
    pub has_long_rope: bool,
    /// Present if the model gives embeddings or relevance scores, and no logits.
    pub pooler: Option<Pooler>,
    /// The tensors that the graph reads for its LoRA adapters. They must be added to the model's checkpoint.
    pub adapter_tensors: Vec<TensorInfo>,
}

impl Model {
    /// The name of the main entry point's output.
    pub fn output(&self) -> &'static str {
        if self.pooler.is_some() { POOLER_INPUT } else { LOGITS }
    }

    /// Whether every token of a sequence sees all the others, so that they must share a forward pass.
    pub fn is_bidirectional(&self) -> bool {
        let mut nodes = self.graph.ids().map(|id| &self.graph[id]).filter(|node| node.entry == EntryId::MAIN);
        nodes.any(|node| node.op.anchor::<Attend>().is_some_and(|attention| attention.sees_ahead))
    }

    /// Whether the graph has a draft entry point, which runs an MTP head or a [`Drafter`](crate::Drafter).
    pub fn has_built_in_drafter(&self) -> bool {
        self.graph.output(DRAFT_LOGITS).is_ok()
    }

    /// Whether an image's tokens see each other both ways in any layer. They must then share a forward pass.
    pub fn sees_whole_images(&self) -> bool {
        let mut attentions = self.graph.ids().filter_map(|id| self.graph[id].op.anchor::<Attend>());
        attentions.any(|attention| attention.sees_whole_images)
    }
}
