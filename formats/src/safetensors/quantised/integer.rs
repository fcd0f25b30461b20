//! Recognises and checks a layer in one of the integer packings: AWQ, GPTQ, or those of compressed-tensors.
//!
//! A checkpoint may give layers settings of their own by patterns, so a layer's bits and groups are taken from its
//! tensors wherever they tell.

use ::safetensors::Dtype;

use super::{QuantisedLayer, refuse_type};
use crate::blocks::{PackedIntegers, Packing, Storage};
use crate::error::{invalid, quoted, unsupported};
use crate::format::affine::code_at;
use crate::safetensors::stored::Stored;
use crate::{Affine, Blocks, Format, Offset, Result, TensorInfo};

/// A layer's tensors, and the sizes that they show.
struct Layer<'a> {
    packing: Packing,
    rows: usize,
    inputs: usize,
    bits: usize,
    groups: usize,
    scales: &'a Stored,
    zeros: Option<&'a Stored>,
    /// The group of each input.
    group_indices: Option<&'a Stored>,
}

impl<'a> QuantisedLayer<'a, '_> {
    /// The layer's weight and, if its inputs are reordered, the tensor `P.input_order` that says how.
    pub(super) fn integers(&mut self) -> Result<Vec<TensorInfo>> {
        let name = quoted(self.name);
        let [height, width] = self.codes.shape[..] else {
            unsupported!(self.folder, "{name} is a stack of packed matrices; each expert must have tensors of its own");
        };
        let layer = match (self.codes.name.ends_with(".qweight"), self.integers.packing) {
            (true, Some(Packing::Awq)) => self.awq(height, width)?,
            (true, Some(packing)) => self.gptq(packing, height, width)?,
            (true, None) => return refuse_type(self.folder, self.codes),
            (false, _) => self.compressed_tensors(height, width)?,
        };
        let Layer { packing, rows, inputs, bits, groups, scales, zeros, .. } = layer;
        let Some(scale_floats) = scales.floats() else { return refuse_type(self.folder, scales) };
        let group = inputs / groups;
        let block = [128, 64, 32].into_iter().find(|&block| inputs.is_multiple_of(groups * block));
        let with_floats = |floats| block.and_then(|block| Affine::new(bits, block, floats));
        let Some(with_biases) = with_floats(Format::F32) else {
            unsupported!(
                self.folder,
                "{name} has {bits} bits in groups of {group}; groups must be a multiple of 32, and bits 1 to 6 or 8"
            );
        };
        let offset = if zeros.is_some() { Offset::ZeroPoint } else { Offset::Symmetric };
        let affine = with_floats(scale_floats).and_then(|affine| affine.with_offset(offset)).unwrap_or(with_biases);

        let input_order =
            layer.group_indices.map(|indices| self.input_order(indices, inputs, group)).transpose()?.flatten();
        let order_tensor = input_order.as_ref().map(|order| {
            let bytes = Vec::from_iter(order.iter().flat_map(|input| input.to_le_bytes()));
            TensorInfo::new(format!("{}.input_order", self.name), vec![1, inputs], Format::I32, bytes.into())
        });
        let packed = PackedIntegers {
            packing,
            format: affine,
            rows,
            inputs,
            groups,
            codes: self.codes.bytes.clone(),
            scales: scales.bytes.clone(),
            scale_floats,
            zeros: zeros.map(|zeros| zeros.bytes.clone()),
            input_order,
        };
        let weight = TensorInfo {
            name: format!("{}.weight", self.name),
            shape: vec![rows, inputs],
            format: Format::Affine(affine),
            blocks: Blocks::new(Storage::Packed(packed)),
        };
        Ok([weight].into_iter().chain(order_tensor).collect())
    }

    fn awq(&mut self, inputs: usize, words: usize) -> Result<Layer<'a>> {
        let rows = 8 * words;
        let scales = self.part(&["scales"])?;
        let zeros = self.part(&["qzeros"])?;
        let groups = scales.shape.first().copied().unwrap_or(1);
        self.expect(scales, None, &[groups, rows])?;
        self.expect(zeros, Some(Dtype::I32), &[groups, words])?;
        Ok(Layer {
            packing: Packing::Awq,
            rows,
            inputs,
            bits: 4,
            groups,
            scales,
            zeros: Some(zeros),
            group_indices: None,
        })
    }

    fn gptq(&mut self, packing: Packing, words: usize, rows: usize) -> Result<Layer<'a>> {
        let scales = self.part(&["scales"])?;
        let zeros = self.part(&["qzeros"])?;
        let group_indices = self.optional_part("g_idx");
        let groups = scales.shape.first().copied().unwrap_or(1);
        let bits = zeros.shape.last().map_or(0, |zero_words| 32 * zero_words / rows);
        let inputs = self.inputs_in(words, bits)?;
        self.expect(scales, None, &[groups, rows])?;
        self.expect(zeros, Some(Dtype::I32), &[groups, rows * bits / 32])?;
        if !(rows * bits).is_multiple_of(32) {
            invalid!(self.folder, "{} does not have whole codes for {rows} outputs", quoted(&zeros.name));
        }
        // A symmetric layer's zero point is the midpoint in either version, even if its file names the wrong one.
        let first_zeros = || (0..rows).map(|row| usize::from(code_at(&zeros.bytes, row, bits)));
        let midpoint = 1 << (bits - 1);
        let is_centred = [midpoint - 1, midpoint].into_iter().any(|stored| first_zeros().all(|zero| zero == stored));
        let zeros = (!self.integers.is_symmetric || !is_centred).then_some(zeros);
        Ok(Layer { packing, rows, inputs, bits, groups, scales, zeros, group_indices })
    }

    fn compressed_tensors(&mut self, rows: usize, width: usize) -> Result<Layer<'a>> {
        let packing = if self.codes.dtype == Dtype::I8 { Packing::Int8 } else { Packing::PackQuantised };
        let bits = match (packing, self.integers.bits) {
            (Packing::Int8, _) => 8,
            (_, Some(bits)) => bits,
            (_, None) => 32 * width / self.stated_inputs()?,
        };
        let inputs = if packing == Packing::Int8 { width } else { self.inputs_in(width, bits)? };
        let scales = self.part(&["weight_scale"])?;
        let zeros = self.optional_part("weight_zero_point");
        let is_per_tensor = scales.shape.iter().all(|&axis| axis == 1);
        let groups = scales.shape.get(1).copied().unwrap_or(1);
        if !is_per_tensor {
            self.expect(scales, None, &[rows, groups])?;
        }
        match zeros {
            Some(zeros) if packing == Packing::Int8 => self.expect(zeros, Some(Dtype::I8), &scales.shape)?,
            Some(zeros) => self.expect(zeros, Some(Dtype::I32), &[(rows * bits).div_ceil(32), groups])?,
            None => {}
        }
        Ok(Layer {
            packing,
            rows,
            inputs,
            bits,
            groups,
            scales,
            zeros,
            group_indices: self.optional_part("weight_g_idx"),
        })
    }

    /// The number of inputs in compressed-tensors' `weight_shape`.
    fn stated_inputs(&mut self) -> Result<usize> {
        let shape = self.part(&["weight_shape"])?;
        let second = shape.bytes.get(shape.bytes.len() / 2..).and_then(<[u8]>::first_chunk).copied();
        match second.map(u32::from_le_bytes) {
            Some(inputs @ 1..) if shape.shape == [2] => Ok(inputs as usize),
            _ => invalid!(self.folder, "the tensor {} does not hold two sizes", quoted(&shape.name)),
        }
    }

    /// The number of codes of `bits` bits that fill `words` words.
    fn inputs_in(&self, words: usize, bits: usize) -> Result<usize> {
        if !(1..=8).contains(&bits) || !(32 * words).is_multiple_of(bits) {
            invalid!(self.folder, "the rows of {} are not whole codes of {bits} bits", quoted(&self.codes.name));
        }
        Ok(32 * words / bits)
    }

    /// The inputs in the order of their groups, or `None` if that is their own order.
    fn input_order(&self, indices: &Stored, inputs: usize, group: usize) -> Result<Option<Vec<u32>>> {
        self.expect(indices, Some(Dtype::I32), &[inputs])?;
        let group_of = |input: u32| u32::from_le_bytes(indices.bytes.as_chunks().0[input as usize]) as usize;
        let mut order = Vec::from_iter(0..inputs as u32);
        // compressed-tensors fills the tensor with −1 until it is calibrated, and a header alone reads as zeros.
        if order.iter().all(|&input| group_of(input) == group_of(0)) {
            return Ok(None);
        }
        order.sort_by_key(|&input| group_of(input));
        if order.iter().enumerate().any(|(place, &input)| group_of(input) != place / group) {
            invalid!(self.folder, "the tensor {} does not give each group {group} inputs", quoted(&indices.name));
        }
        if !order.is_sorted() && (self.name.contains(".experts.") || self.name.ends_with("lm_head")) {
            unsupported!(self.folder, "{} reorders the inputs of an expert or of the LM head", quoted(&indices.name));
        }
        Ok((!order.is_sorted()).then_some(order))
    }

    fn expect(&self, part: &Stored, dtype: Option<Dtype>, shape: &[usize]) -> Result<()> {
        if dtype.is_some_and(|dtype| dtype != part.dtype) {
            return refuse_type(self.folder, part);
        }
        if part.shape != shape {
            invalid!(self.folder, "the tensor {} is {:?}; expected {shape:?}", quoted(&part.name), part.shape);
        }
        Ok(())
    }
}
