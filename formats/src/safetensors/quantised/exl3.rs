//! An EXL3 layer: a trellis, and the vectors `P.suh` and `P.svh` that scale its inputs and its outputs.

use ::safetensors::Dtype;

use super::{QuantisedLayer, refuse_type};
use crate::blocks::Storage;
use crate::error::{invalid, quoted, unsupported};
use crate::{Blocks, Codebook, Format, Result, TensorInfo, Trellis};

impl QuantisedLayer<'_, '_> {
    pub(super) fn exl3(&mut self) -> Result<Vec<TensorInfo>> {
        let codes = self.codes;
        let layer = quoted(self.name);
        if codes.dtype != Dtype::I16 {
            return refuse_type(self.folder, codes);
        }
        let [depth, bands, halfwords] = codes.shape[..] else { return refuse_type(self.folder, codes) };
        if self.name.rsplit('.').next().is_some_and(|last| last.starts_with("rank")) {
            unsupported!(self.folder, "{layer} is one rank's part of a TR3 layer, which is not supported");
        }
        let has = |marker: &str| self.by_name.contains_key(format!("{}.{marker}", self.name).as_str());
        let codebook = match (has("mcg"), has("mul1")) {
            (false, false) => Codebook::ThreeInst,
            (true, false) => Codebook::Mcg,
            (false, true) => Codebook::Mul1,
            (true, true) => invalid!(self.folder, "{layer} names both of the codebooks mcg and mul1"),
        };
        let Some(trellis) = Trellis::new(halfwords / 8, codebook).filter(|_| halfwords.is_multiple_of(8)) else {
            let bits = halfwords as f64 / 16.0;
            unsupported!(self.folder, "{layer} has {bits} bits for each weight, which its codebook does not allow");
        };
        let shape = vec![bands * Trellis::SIDE, depth * Trellis::SIDE];
        if shape.iter().any(|side| !side.is_multiple_of(Trellis::ROTATION)) {
            invalid!(self.folder, "{layer} is {shape:?}; EXL3 needs multiples of {}", Trellis::ROTATION);
        }
        let outputs = self.scaling("sv", shape[0])?;
        let inputs = self.scaling("su", shape[1])?;
        let blocks =
            Blocks::new(Storage::Rings { bytes: codes.bytes.clone(), bands, ring_bytes: trellis.ring_bytes() });
        let name = format!("{}.weight", self.name);
        let format = Format::Trellis(trellis);
        Ok(vec![TensorInfo { name, shape, format, blocks }, outputs, inputs])
    }

    /// Reads the vector that scales the layer's inputs (`su`) or its outputs (`sv`). Older files have only its signs,
    /// as bits, under a name without the `h`.
    fn scaling(&mut self, side: &str, width: usize) -> Result<TensorInfo> {
        let stored = self.part(&[&format!("{side}h"), side])?;
        let (format, bytes) = match (stored.floats(), stored.dtype) {
            (Some(format), _) => (format, stored.bytes.clone()),
            (None, Dtype::I16) => {
                let signs = stored
                    .bytes
                    .iter()
                    .flat_map(|byte| (0..8).map(move |bit| [1f32, -1.0][usize::from(byte >> bit & 1)]));
                (Format::F32, Vec::from_iter(signs.flat_map(f32::to_le_bytes)).into())
            }
            _ => return refuse_type(self.folder, stored),
        };
        if bytes.len() != format.row_bytes(width) {
            invalid!(self.folder, "the tensor {} is {:?}; expected {width} scales", quoted(&stored.name), stored.shape);
        }
        Ok(TensorInfo::new(format!("{}.{side}h", self.name), vec![width], format, bytes))
    }
}
