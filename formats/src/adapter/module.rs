//! The pair of tensors with which an adapter changes one module.

use std::collections::BTreeMap;
use std::path::Path;

use super::low_rank::{LowRank, Term};
use crate::error::{invalid, quoted, unsupported};
use crate::{Format, Result, TensorInfo};

/// How a file lays out `A` and `B`.
#[derive(Debug, Clone, Copy)]
pub(super) enum Layout {
    /// `[rank, inputs]` and `[outputs, rank]`, perhaps after an axis of experts or heads.
    Plain,
    /// `[inputs, rank]` and `[outputs, rank]`, as GGUF has those of an embedding.
    TransposedA,
    /// `[experts · rank, inputs]` and `[outputs, rank · experts]`, as PEFT has those of stacked experts.
    Experts { rank: usize },
}

#[derive(Debug, Clone)]
pub(super) struct Module {
    pub a: TensorInfo,
    pub b: TensorInfo,
    pub layout: Layout,
    pub scale: f32,
}

/// What an adapter's files hold.
#[derive(Debug, Clone, Default)]
pub(super) struct Contents {
    /// The base's architecture, which only GGUF states.
    pub architecture: Option<String>,
    pub modules: BTreeMap<String, Module>,
    pub base_copies: Vec<TensorInfo>,
}

/// The tensors of each module, while a file is being read.
#[derive(Default)]
pub(super) struct Halves(BTreeMap<String, [Option<TensorInfo>; 2]>);

impl Halves {
    /// Takes a tensor whose `name` is a module's and then a suffix, and refuses any other. Each pair of `suffixes` has
    /// that of `A` and that of `B`.
    pub fn take(&mut self, path: &Path, name: &str, suffixes: &[[&str; 2]], tensor: &TensorInfo) -> Result<()> {
        let mut halves = suffixes.iter().flat_map(|pair| pair.iter().enumerate());
        let Some((half, module)) = halves.find_map(|(half, suffix)| Some((half, name.strip_suffix(suffix)?))) else {
            let name = quoted(&tensor.name);
            unsupported!(path, "the tensor {name} is no LoRA matrix; merge this adapter into its base");
        };
        if self.0.entry(module.to_owned()).or_default()[half].replace(tensor.clone()).is_some() {
            invalid!(path, "the module {} has two pairs of LoRA matrices", quoted(module));
        }
        Ok(())
    }

    /// Each module with its `A` and its `B`.
    pub fn pairs(self, path: &Path) -> Result<Vec<(String, [TensorInfo; 2])>> {
        let pair = |(module, halves): (String, [Option<TensorInfo>; 2])| match halves {
            [Some(a), Some(b)] => Ok((module, [a, b])),
            [a, _] => {
                let missing = if a.is_some() { "B" } else { "A" };
                invalid!(path, "the module {} has no LoRA matrix {missing}", quoted(&module))
            }
        };
        self.0.into_iter().map(pair).collect()
    }
}

impl Module {
    /// Checks that the tensors' shapes agree. `scale` is given the rank.
    pub fn new(path: &Path, [a, b]: [TensorInfo; 2], layout: Layout, scale: impl FnOnce(usize) -> f32) -> Result<Self> {
        let mut module = Self { a, b, layout, scale: 1.0 };
        let Some([_, rank, _, _]) = module.sizes().filter(|sizes| !sizes.contains(&0)) else {
            let [a, b] = [&module.a, &module.b].map(|tensor| format!("{} is {:?}", quoted(&tensor.name), tensor.shape));
            invalid!(path, "{a} and {b}, which are not the two matrices of one rank");
        };
        if let Some(tensor) = [&module.a, &module.b].into_iter().find(|tensor| tensor.format == Format::I32) {
            invalid!(path, "the tensor {} holds integers; expected weights", quoted(&tensor.name));
        }
        module.scale = scale(rank);
        if !module.scale.is_finite() {
            invalid!(path, "the alpha of {} is not a finite number", quoted(&module.a.name));
        }
        Ok(module)
    }

    /// The number of matrices, their rank, and their outputs and inputs, if the shapes agree on those.
    fn sizes(&self) -> Option<[usize; 4]> {
        match (self.layout, &self.a.shape[..], &self.b.shape[..]) {
            (Layout::Plain, &[rank, inputs], &[outputs, columns])
            | (Layout::TransposedA, &[inputs, rank], &[outputs, columns]) => {
                (columns == rank).then_some([1, rank, outputs, inputs])
            }
            (Layout::Plain, &[matrices, rank, inputs], &[also_matrices, outputs, columns]) => {
                (columns == rank && also_matrices == matrices).then_some([matrices, rank, outputs, inputs])
            }
            (Layout::Experts { rank }, &[rows, inputs], &[outputs, columns]) => {
                (columns == rows && rows.checked_rem(rank) == Some(0)).then(|| [rows / rank, rank, outputs, inputs])
            }
            _ => None,
        }
    }

    pub fn decode(&self) -> LowRank {
        let [matrices, rank, outputs, inputs] = self.sizes().expect("the shapes were checked");
        let [a, b] = [&self.a, &self.b].map(|tensor| {
            let mut values = vec![0.0; tensor.elements() as usize];
            tensor.format.decode(&tensor.blocks.to_bytes(), &mut values);
            tensor.blocks.release();
            values
        });
        let term = |matrix: usize, nth: usize| {
            let (a_start, a_stride) = match self.layout {
                Layout::TransposedA => (nth, rank),
                Layout::Plain | Layout::Experts { .. } => ((matrix * rank + nth) * inputs, 1),
            };
            let (b_start, b_stride) = match self.layout {
                Layout::Experts { .. } => (nth * matrices + matrix, rank * matrices),
                Layout::Plain | Layout::TransposedA => (matrix * outputs * rank + nth, rank),
            };
            Term {
                a: a[a_start..].iter().step_by(a_stride).take(inputs).copied().collect(),
                b: b[b_start..].iter().step_by(b_stride).take(outputs).copied().collect(),
                scale: self.scale,
            }
        };
        let terms = |matrix: usize| (0..rank).map(|nth| term(matrix, nth)).collect();
        LowRank { inputs, outputs, matrices: (0..matrices).map(terms).collect() }
    }
}
