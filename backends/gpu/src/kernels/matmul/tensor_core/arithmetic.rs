//! The number format in which a matmul multiplies on tensor cores. It depends on the weight and the card, and never on
//! the batch.

use std::fmt;

use tensorweld_driver::Card;
use tensorweld_formats::Format;
use tensorweld_graph::DType;

use crate::settings::Precision;
use crate::weights::layout::{K_BLOCK, Order};
use crate::weights::scheme::Scheme;

/// What the operands of a tensor-core matmul are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Arithmetic {
    /// Weights and activations are halves. To fit that range, each output and each row is first divided by a power of
    /// two, its *magnitude*.
    Halves,
    /// Weight codes meet int8 activations. The exact sum of each `group` inputs is scaled, and added to the total.
    Int8 { group: usize },
    /// FP8 (E4M3) weights meet FP8 activations, with a scale for each `group` inputs.
    Fp8 { group: usize },
}

impl Arithmetic {
    /// Chooses for a weight in `format`, whose input has the type `input` in the graph.
    pub fn choose(format: Format, input: DType, card: Card, precision: Precision) -> Self {
        // Data-centre cards multiply halves so quickly that scaling the sums of smaller groups costs more than bytes
        // save.
        let is_data_centre = matches!(card.capability, 80 | 90..120);
        let is_worthwhile = |group: usize| group == K_BLOCK || !is_data_centre;
        let scaling = Scheme::of(format).scaling;
        match input {
            // No card gains from scaling every 16 inputs.
            DType::Int8 { group } if scaling.parts() == 1 && is_worthwhile(group) => Self::Int8 { group },
            _ if precision == Precision::Fp8 && card.has_fp8() && format.is_fp8() && is_worthwhile(scaling.run) => {
                Self::Fp8 { group: scaling.run }
            }
            _ => Self::Halves,
        }
    }

    /// The order in which weights must be laid out for this arithmetic.
    pub fn order(self) -> Order {
        if self == Self::Halves { Order::F16 } else { Order::Int8 }
    }

    /// The activations of a K block that share a scale.
    pub fn group(self) -> usize {
        if let Self::Int8 { group } | Self::Fp8 { group } = self { group } else { K_BLOCK }
    }

    pub fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8 { .. })
    }

    /// The value that stands for this arithmetic in `matmul.cuh`.
    pub(super) fn template_id(self) -> usize {
        match self {
            Self::Halves => 0,
            Self::Int8 { .. } => 1,
            Self::Fp8 { .. } => 2,
        }
    }
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Halves => write!(f, "f16"),
            Self::Int8 { group } => write!(f, "int8/{group}"),
            Self::Fp8 { group } => write!(f, "fp8/{group}"),
        }
    }
}
