//! The trait that each affine format implements.

use tensorweld_formats::Format;

use super::panel::{Panel, Scale};
use super::repack::RepackPlan;
use crate::simd::Simd;

/// The inputs that are unpacked at a time, and that share a scale of int8 activations.
pub(super) const GROUP: usize = 32;
/// The quads in a group. A *quad* is a vector with the codes of four consecutive inputs in each lane.
pub(super) const QUADS: usize = GROUP / 4;

/// One format's tile layout: how a block is repacked into it, and how the kernels unpack it in registers.
pub(crate) trait Codec: Sized + 'static {
    const FORMAT: Format;
    /// The largest unpacked code. Above 127, codes are signed, and must come from [`Simd::wide_codes`].
    const MAX_CODE: u8;
    /// Whether each 16 inputs have a scale of their own, rather than each 32.
    const SCALE_PER_16: bool = false;
    /// The code that stands for zero, if the format has no other offset. Wide codes add [`Simd::WIDE_BIAS`] to it.
    const ZERO: Option<u8> = None;
    /// The bytes in one row's block.
    const BYTES: usize = Self::FORMAT.block_bytes();
    /// The groups in a block.
    const GROUPS: usize = Self::FORMAT.block_weights() / GROUP;

    /// Lists the fields of a repacked block, in the order in which `unpack` uses them.
    fn plan_repack(plan: &mut RepackPlan);

    /// Passes the quads of one of the block's groups to `sink`, in order, and returns the scale of each 16 inputs.
    fn unpack<S: Simd>(panel: Panel<'_, S>, group: usize, sink: impl FnMut(usize, S::Ints)) -> [Scale<S>; 2];

    /// A scale with the offset that [`ZERO`](Self::ZERO) implies.
    #[inline(always)]
    fn centred<S: Simd>(s: S, scale: S::Floats) -> Scale<S> {
        let zero = const { zero_point::<S, Self>().expect("the format has a zero point") };
        [scale, s.mul(scale, s.splat(zero as f32))]
    }
}

/// The unpacked code that stands for zero on an instruction set, unless the format has offsets.
pub(super) const fn zero_point<S: Simd, C: Codec>() -> Option<u32> {
    match C::ZERO {
        Some(zero) if C::MAX_CODE > 127 => Some(zero as u32 + S::WIDE_BIAS as u32),
        Some(zero) => Some(zero as u32),
        None => None,
    }
}
