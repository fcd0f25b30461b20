//! Tensors, as a file's header describes them.

use std::collections::HashMap;
use std::path::Path;

use half::{bf16, f16};

use crate::blocks::{Storage, Transposed};
use crate::error::{invalid, quoted};
use crate::{Blocks, Bytes, Format, Result};

/// The tensor of a drafter with a reduced vocabulary that gives each of its tokens' ids in the model's vocabulary.
pub(crate) const DRAFT_VOCABULARY: &str = "d2t";

/// 64-bit integers as 32-bit ones. One that does not fit becomes the largest.
pub(crate) fn narrowed(bytes: &[u8]) -> Bytes {
    let narrow = |&bytes| i32::try_from(i64::from_le_bytes(bytes)).unwrap_or(i32::MAX).to_le_bytes();
    Vec::from_iter(bytes.as_chunks().0.iter().flat_map(narrow)).into()
}

/// A tensor's name, shape and format. [`crate::Checkpoint::blocks`] gives its weights.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    /// The name, as the file spells it.
    pub name: String,
    /// The axes, outermost first, in either container: a matrix is `[outputs, inputs]`.
    pub shape: Vec<usize>,
    /// How the weights are stored.
    pub format: Format,
    pub(crate) blocks: Blocks,
}

impl TensorInfo {
    /// Describes a tensor whose blocks lie one after another in `bytes`.
    pub(crate) fn new(name: String, shape: Vec<usize>, format: Format, bytes: Bytes) -> Self {
        Self { name, shape, format, blocks: Blocks::new(Storage::Contiguous(bytes)) }
    }

    /// A tensor in memory, in the narrowest float format that holds all of its values exactly.
    pub fn of_floats(name: String, shape: Vec<usize>, values: &[f32]) -> Self {
        let (format, bytes): (_, Vec<u8>) = if values.iter().all(|&x| bf16::from_f32(x).to_f32() == x) {
            (Format::BF16, values.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect())
        } else if values.iter().all(|&x| f16::from_f32(x).to_f32() == x) {
            (Format::F16, values.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect())
        } else {
            (Format::F32, values.iter().flat_map(|x| x.to_le_bytes()).collect())
        };
        Self::new(name, shape, format, bytes.into())
    }

    /// The number of weights.
    pub fn elements(&self) -> u64 {
        self.shape.iter().map(|&axis| axis as u64).product()
    }

    /// The bytes that its blocks take, without padding.
    pub fn byte_len(&self) -> u64 {
        self.blocks.byte_len() as u64
    }

    /// The transpose of this tensor, if it is a matrix whose rows can be read apart.
    pub(crate) fn transposed(&self) -> Option<Self> {
        let [rows, columns] = self.shape[..].try_into().ok().filter(|_| self.format.band_rows() == 1)?;
        let transposed = Transposed { source: self.blocks.clone(), format: self.format, rows, columns };
        let format = transposed.floats();
        let blocks = Blocks::new(Storage::Transposed(transposed));
        Some(Self { name: self.name.clone(), shape: vec![columns, rows], format, blocks })
    }

    /// The length of the innermost axis.
    pub(crate) fn inputs(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }
}

/// Tensors in file order, with distinct names.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tensors {
    list: Vec<TensorInfo>,
    by_name: HashMap<String, usize>,
}

impl Tensors {
    /// Adds a tensor of the file at `path`.
    pub(crate) fn push(&mut self, path: &Path, tensor: TensorInfo) -> Result<()> {
        if self.by_name.insert(tensor.name.clone(), self.list.len()).is_some() {
            invalid!(path, "the tensor {} appears twice", quoted(&tensor.name));
        }
        self.list.push(tensor);
        Ok(())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&TensorInfo> {
        self.by_name.get(name).map(|&index| &self.list[index])
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &TensorInfo> {
        self.list.iter()
    }
}
