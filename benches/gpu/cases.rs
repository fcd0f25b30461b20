//! The models that are timed, and the workloads that each is timed on.

use std::fmt;

/// The context of a long conversation, in tokens.
const DEEP: usize = 16_384;
const PROMPT_TOKENS: usize = 512;

/// A published model's shapes and weight format, as `oracle/make_benchmark.py` names them, with its workloads.
pub struct Case {
    pub name: &'static str,
    pub shape: &'static str,
    pub format: &'static str,
    /// The nearest format that llama.cpp reads.
    pub peer_format: &'static str,
    /// The layers to keep of a model that does not fit one card whole.
    pub layers: Option<usize>,
    pub workloads: Vec<Workload>,
}

/// One measurement of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Workload {
    pub phase: Phase,
    /// The tokens of each sequence in a forward pass.
    pub tokens: usize,
    pub sequences: usize,
    /// The tokens that each sequence already has in its KV cache.
    pub depth: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Prefill,
    /// Every token has logits. Any tokens after a sequence's first are draft tokens.
    Decode,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { phase: Phase::Prefill, tokens, .. } => write!(f, "Prefill {tokens}"),
            Self { tokens: 1, sequences: 1, .. } => write!(f, "Decode"),
            Self { tokens: 1, sequences, .. } => write!(f, "Decode, {sequences} sequences"),
            Self { tokens, .. } => write!(f, "{tokens} drafted rows"),
        }?;
        if self.depth > 0 { write!(f, " at depth {}", self.depth) } else { Ok(()) }
    }
}

/// The models of a full run.
pub fn all() -> Vec<Case> {
    let prefill = Workload { phase: Phase::Prefill, tokens: PROMPT_TOKENS, sequences: 1, depth: 0 };
    let decode = Workload { phase: Phase::Decode, tokens: 1, ..prefill };
    let short = [prefill, Workload { tokens: 4 * PROMPT_TOKENS, ..prefill }, decode];
    let deep = [Workload { depth: DEEP, ..prefill }, Workload { depth: DEEP, ..decode }];
    let deepest = [Workload { tokens: 8, depth: DEEP, ..decode }, Workload { depth: 137_000, ..decode }];
    let batched = [16, 32, 64].map(|sequences| Workload { sequences, ..decode });
    let case = |name, shape, format, workloads: &[&[Workload]]| Case {
        name,
        shape,
        format,
        peer_format: format,
        layers: None,
        workloads: workloads.concat(),
    };
    vec![
        Case { peer_format: "q2_0", ..case("27b-pq2_0", "27b", "pq2_0", &[&short, &deep, &deepest, &batched]) },
        Case { peer_format: "q2_0", ..case("27b-ptq1_0", "27b", "ptq1_0", &[&short]) },
        case("llama-q4_k_m", "llama-8b", "q4_k", &[&short, &deep, &batched]),
        case("llama-bf16", "llama-8b", "bf16", &[&short]),
        case("gemma-4", "gemma-4-26b", "q4_k", &[&short]),
        Case { layers: Some(4), ..case("glm-5.2", "glm-5.2", "iq2_xxs", &[&short]) },
    ]
}
