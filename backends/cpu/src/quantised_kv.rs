//! Reads a quantised KV cache. A kernel dequantises what it needs of a page into scratch memory, and goes on as if the
//! page had held floats.

use bytemuck::cast_slice;
use half::f16;
use tensorweld_codegen::KvCacheType;
use tensorweld_reference::host::{HeadLayout, QuantisedLayout};

use crate::simd::{LANES, Lanes, Simd};
use crate::tile::{Element, PANELS, TileRow};

/// One head's rows of a page. If the cache is quantised, `E` must be `f32`, and they are dequantised into `scratch`.
pub(crate) fn head_rows<'a, S: Simd, E: Element>(
    s: S,
    quantised: Option<QuantisedLayout>,
    layout: HeadLayout,
    page: &'a [u8],
    head: usize,
    scratch: &'a mut [TileRow],
) -> &'a [TileRow<E>] {
    let rows = layout.rows();
    let Some(quantised) = quantised else { return &cast_slice(page)[head * rows..][..rows] };
    dequantise(s, quantised, &page[head * quantised.bytes()..][..quantised.bytes()], (0..rows).zip(&mut *scratch));
    cast_slice(&scratch[..rows])
}

/// Dequantises one token's latent, given one head's part of its page.
pub(crate) fn dequantise_latent<S: Simd>(
    s: S,
    quantised: QuantisedLayout,
    head: &[u8],
    token: usize,
    to: &mut [TileRow],
) {
    dequantise(s, quantised, head, (token..quantised.head.rows()).step_by(quantised.head.tokens).zip(to));
}

/// Dequantises each listed row of one head's part of a page into the buffer that it is paired with.
fn dequantise<'a, S: Simd>(
    s: S,
    quantised: QuantisedLayout,
    head: &[u8],
    rows: impl Iterator<Item = (usize, &'a mut TileRow)>,
) {
    let (codes, scales) = head.split_at(quantised.code_bytes());
    let codes = codes.as_chunks::<LANES>().0;
    let scales = cast_slice::<u8, f16>(scales);
    s.enter(
        #[inline(always)]
        move || {
            let zero = s.splat(quantised.zero());
            let vectors = quantised.row_bytes() / LANES;
            for (row, to) in rows {
                let codes = &codes[row * vectors..][..vectors];
                let mut row_scales = [zero; PANELS];
                if row < quantised.head.key_width {
                    let scales = &cast_slice::<f16, Lanes<f16>>(scales)[row / KvCacheType::GROUP * PANELS..][..PANELS];
                    for (row_scale, scales) in row_scales.iter_mut().zip(scales) {
                        *row_scale = s.load_f16(scales);
                    }
                } else {
                    let [low, high] =
                        *scales[quantised.value_scales(row)..].first_chunk().expect("a row has two scales");
                    let low = s.load_f16(&[low; LANES]);
                    let high = s.load_f16(&[high; LANES]);
                    row_scales = [low, low, high, high];
                }
                for (panel, to) in to.iter_mut().enumerate() {
                    let codes = match (quantised.bits, panel) {
                        (8, _) => s.load_bytes(&codes[panel]),
                        (_, 0 | 1) => s.and(s.load_bytes(&codes[panel]), s.splat_word(15)),
                        _ => s.shift_right(s.load_bytes(&codes[panel - 2]), 4),
                    };
                    s.store(s.mul(s.sub(s.convert(codes), zero), row_scales[panel]), to);
                }
            }
        },
    );
}
