//! The models that are timed, and what each is timed on.

use std::fmt;

/// The depth of a long conversation.
const DEEP: usize = 16_384;
const PROMPT_TOKENS: usize = 512;

/// A published model's shapes, as `oracle/make_benchmark.py` names them.
pub struct Case {
    pub name: &'static str,
    pub shape: &'static str,
    pub format: &'static str,
    /// The nearest format that llama.cpp reads.
    pub peer_format: &'static str,
    /// For a model that does not fit one card whole.
    pub layers: Option<usize>,
    pub works: Vec<Work>,
}

/// One figure of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Work {
    pub kind: Kind,
    /// The tokens of each sequence in a step.
    pub tokens: usize,
    pub sequences: usize,
    /// The tokens that each sequence holds before.
    pub depth: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Prefill,
    /// Every token has logits. Any after the first are drafts.
    Decode,
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { kind: Kind::Prefill, tokens, .. } => write!(f, "Prefill {tokens}"),
            Self { tokens: 1, sequences: 1, .. } => write!(f, "Decode"),
            Self { tokens: 1, sequences, .. } => write!(f, "Decode, {sequences} sequences"),
            Self { tokens, .. } => write!(f, "{tokens} drafted rows"),
        }?;
        if self.depth > 0 { write!(f, " at depth {}", self.depth) } else { Ok(()) }
    }
}

pub fn all() -> Vec<Case> {
    let prefill = Work { kind: Kind::Prefill, tokens: PROMPT_TOKENS, sequences: 1, depth: 0 };
    let decode = Work { kind: Kind::Decode, tokens: 1, ..prefill };
    let short = [prefill, Work { tokens: 4 * PROMPT_TOKENS, ..prefill }, decode];
    let deep = [Work { depth: DEEP, ..prefill }, Work { depth: DEEP, ..decode }];
    let deepest = [Work { tokens: 8, depth: DEEP, ..decode }, Work { depth: 137_000, ..decode }];
    let batched = [16, 32, 64].map(|sequences| Work { sequences, ..decode });
    let case = |name, shape, format, works: &[&[Work]]| Case {
        name,
        shape,
        format,
        peer_format: format,
        layers: None,
        works: works.concat(),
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
