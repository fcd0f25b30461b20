//! Pages of integer codes. Kernels widen what they need of one into scratch, and go on as if it had held floats.

use bytemuck::cast_slice;
use half::f16;

use crate::simd::{LANES, Lanes, Simd};
use crate::tile::{Element, PANELS, TileRow};
use tensorweld_codegen::KvCacheType;
use tensorweld_reference::host::{Coded, HeadLayout};

/// One head's rows of a page. If the cache is coded, `E` is `f32`, and `scratch` has room for them.
pub(crate) fn head_rows<'a, S: Simd, E: Element>(
    s: S,
    coded: Option<Coded>,
    layout: HeadLayout,
    page: &'a [u8],
    head: usize,
    scratch: &'a mut [TileRow],
) -> &'a [TileRow<E>] {
    let rows = layout.rows();
    let Some(coded) = coded else { return &cast_slice(page)[head * rows..][..rows] };
    widen(s, coded, &page[head * coded.bytes()..][..coded.bytes()], (0..rows).zip(&mut *scratch));
    cast_slice(&scratch[..rows])
}

/// One token's latent, from a head's part of a page.
pub(crate) fn widen_latent<S: Simd>(s: S, coded: Coded, head: &[u8], token: usize, to: &mut [TileRow]) {
    widen(s, coded, head, (token..coded.head.rows()).step_by(coded.head.tokens).zip(to));
}

fn widen<'a, S: Simd>(s: S, coded: Coded, head: &[u8], rows: impl Iterator<Item = (usize, &'a mut TileRow)>) {
    let (codes, scales) = head.split_at(coded.code_bytes());
    let (codes, scales) = (codes.as_chunks::<LANES>().0, cast_slice::<u8, f16>(scales));
    s.enter(
        #[inline(always)]
        move || {
            let (zero, vectors) = (s.splat(coded.zero()), coded.row_bytes() / LANES);
            for (row, to) in rows {
                let (codes, mut factors) = (&codes[row * vectors..][..vectors], [zero; PANELS]);
                if row < coded.head.key_width {
                    let scales = &cast_slice::<f16, Lanes<f16>>(scales)[row / KvCacheType::GROUP * PANELS..][..PANELS];
                    for (factor, scales) in factors.iter_mut().zip(scales) {
                        *factor = s.load_f16(scales);
                    }
                } else {
                    let [low, high] = *scales[coded.value_scales(row)..].first_chunk().expect("a row has two scales");
                    let (low, high) = (s.load_f16(&[low; LANES]), s.load_f16(&[high; LANES]));
                    factors = [low, low, high, high];
                }
                for (panel, to) in to.iter_mut().enumerate() {
                    let codes = match (coded.bits, panel) {
                        (8, _) => s.load_bytes(&codes[panel]),
                        (_, 0 | 1) => s.and(s.load_bytes(&codes[panel]), s.splat_word(15)),
                        _ => s.shift_right(s.load_bytes(&codes[panel - 2]), 4),
                    };
                    s.store(s.mul(s.sub(s.convert(codes), zero), factors[panel]), to);
                }
            }
        },
    );
}
