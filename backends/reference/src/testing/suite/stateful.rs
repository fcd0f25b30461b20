//! The cases of the anchors that have state.

use tensorweld_formats::Format;
use tensorweld_graph::Extent;
use tensorweld_ops::{Attend, HeadOrder, append, append_keys, append_latents, append_within, attend, choose_keys};
use tensorweld_ops::{append_over, earlier_in_step, l2_norm, merge, pool, scan, spaced_conv};

use crate::testing::{Check, Tensors, rows};
use tensorweld_codegen::KvCacheType;

/// Attention across pages, and with values beyond half precision, which saturate in the cache.
pub fn attention() -> Vec<Check> {
    let mut checks = Vec::new();
    for [heads, kv_heads, key, value] in
        [[6, 2, 64, 64], [2, 2, 20, 72], [5, 1, 32, 128], [6, 1, 256, 256], [3, 3, 6, 7]]
    {
        let coded = match key {
            20 | 256 => Some(KvCacheType::Int4),
            64 | 6 => Some(KvCacheType::Int8),
            _ => None,
        };
        for cache in [KvCacheType::F16, KvCacheType::F32].into_iter().chain(coded) {
            let tensors = Tensors::new(5).rows("q", heads * key).rows("k", kv_heads * key).rows("v", kv_heads * value);
            let case = tensors.build(|s| {
                let (keys, values) = (rows(s, "k").reshape(&[kv_heads, key]), rows(s, "v").reshape(&[kv_heads, value]));
                let attend = Attend { skips_first: key == 32, ..Attend::for_width(key) };
                attend.over(rows(s, "q").reshape(&[heads, key]) * 12.0, append(s, keys, values), None)
            });
            checks.push(Check { cache, ..Check::new(format!("{heads} heads of {key}, {cache:?}"), case, 135, 1e-5) });
        }
    }
    let case = Tensors::new(6).rows("x", 16).build(|s| {
        let x = rows(s, "x").reshape(&[1, 16]);
        attend(x, append(s, x, x * 1e6))
    });
    checks.push(Check { cache: KvCacheType::F16, ..Check::new("huge values in the cache".to_owned(), case, 9, 1e-5) });
    checks
}

/// Latent attention over the indexer's choice, and over everything. The indexer's scores are whole numbers, so they are
/// exact in any order, and many tie.
pub fn sparse_attention() -> Vec<Check> {
    let check = |([heads, width, value_width], k, tokens, cache): ([usize; 3], Option<usize>, usize, KvCacheType)| {
        let tensors = Tensors::new(13).rows("q", heads * width).rows("latent", width);
        // Matrix units take only the second width.
        let key = if heads == 4 { 20 } else { 32 };
        let case = tensors.whole_rows("probe", 9 * key).whole_rows("weights", 9).whole_rows("key", key).build(|s| {
            let (probes, weights) = (rows(s, "probe").reshape(&[9, key]), rows(s, "weights"));
            let chosen = k.map(|k| choose_keys(probes, weights, append_keys(s, Extent::Whole, rows(s, "key")), k));
            let (queries, history) =
                (rows(s, "q").reshape(&[heads, width]), append_latents(s, Extent::Whole, rows(s, "latent")));
            let value_width = Some(value_width);
            Attend { scale: 0.7, value_width, skips_first: k.is_none(), ..Attend::default() }
                .over(queries, history, chosen)
        });
        Check { cache, ..Check::new(format!("{heads} heads on latents of {width}, top {k:?}"), case, tokens, 1e-5) }
    };
    let shapes = [
        ([4, 160, 128], Some(16), 140, KvCacheType::F16),
        ([3, 22, 9], Some(150), 290, KvCacheType::F32),
        ([11, 48, 32], Some(70), 200, KvCacheType::F16),
        ([66, 72, 64], None, 135, KvCacheType::F16),
        ([4, 160, 128], None, 135, KvCacheType::Int4),
    ];
    shapes.map(check).into()
}

/// Windows of keys and values and of latents, with sinks. The long texts go round their rings.
pub fn windows() -> Vec<Check> {
    let check = |(window, has_latents, tokens, cache): (usize, bool, usize, KvCacheType)| {
        let tensors = Tensors::new(15).rows("q", 4 * 32).rows("k", 2 * 32).rows("v", 2 * 32);
        let case = tensors.random("sinks", &[4], Format::F32).build(|s| {
            let ([keys, values], extent) = (["k", "v"].map(|it| rows(s, it).reshape(&[2, 32])), Extent::Window(window));
            let history =
                if has_latents { append_latents(s, extent, keys) } else { append_within(s, extent, keys, values) };
            let attend = Attend { value_width: has_latents.then_some(32), is_partial: true, ..Attend::for_width(1) };
            merge(&[attend.over(rows(s, "q").reshape(&[4, 32]), history, None)], s.weight("sinks") * 4.0)
        });
        let name = format!("a window of {window} {}, {cache:?}", if has_latents { "latents" } else { "keys" });
        Check { cache, ..Check::new(name, case, tokens, 1e-5) }
    };
    let shapes = [
        (1, false, 70, KvCacheType::F32),
        (65, false, 600, KvCacheType::F16),
        (130, false, 200, KvCacheType::Int8),
        (20, true, 600, KvCacheType::F16),
        (130, true, 200, KvCacheType::Int4),
    ];
    shapes.map(check).into()
}

/// What drafters of blocks and vision towers do: attention to the whole step, windows on a cache that is kept whole, one
/// cache for two layers, and rows from earlier in the step.
pub fn whole_steps() -> Vec<Check> {
    let check = |(width, extent, reach, sees_ahead): (usize, Extent, Option<usize>, bool)| {
        let case = Tensors::new(18).rows("q", 4 * width).rows("k", 2 * width).rows("v", 2 * width).build(|s| {
            let ([keys, values], queries) = (["k", "v"].map(|it| rows(s, it).reshape(&[2, width])), rows(s, "q"));
            let (attend, history) =
                (Attend { sees_ahead, reach, ..Attend::for_width(4) }, append_within(s, extent, keys, values));
            let mixed = attend.over(queries.reshape(&[4, width]), history, None);
            if width == 72 {
                return attend.over(mixed, append_over(s, history, values, keys), None);
            }
            if sees_ahead { mixed.flatten() + earlier_in_step(queries, 2) } else { mixed }
        });
        let name = format!("heads of {width} in {extent:?} within {reach:?}, ahead {sees_ahead}");
        Check { cache: KvCacheType::F16, sees_steps: sees_ahead, ..Check::new(name, case, 140, 1e-5) }
    };
    [(72, Extent::Whole, None, true), (32, Extent::Window(70), None, true), (32, Extent::Whole, Some(20), false)]
        .map(check)
        .into()
}

/// Pooling; attention to the rows of blocks, all or chosen; and attention to the tokens of chosen blocks.
pub fn blocks() -> Vec<Check> {
    let pooled = [[4, 2, 150], [32, 1, 7]].map(|[block, parts, width]| {
        let tensors = Tensors::new(16).rows("values", parts * width).rows("scores", parts * width);
        let case = tensors.random("bias", &[block, parts, width], Format::F32).build(|s| {
            let [values, scores] = ["values", "scores"].map(|name| rows(s, name).reshape(&[parts, width]));
            pool(s, values, scores * 4.0, s.weight("bias"))
        });
        Check::new(format!("pooling {parts} blocks of {block}"), case, 70, 2e-6)
    });
    let attended = |(block, k, by_token, tokens, cache): (usize, Option<usize>, bool, usize, KvCacheType)| {
        let tensors = Tensors::new(17).rows("q", 6 * 32).rows("latent", 2 * 96);
        let case = tensors.whole_rows("probe", 3 * 32).whole_rows("weights", 3).whole_rows("key", 32).build(|s| {
            let (probes, blocks) = (rows(s, "probe").reshape(&[3, 32]), Extent::Blocks(block));
            let chosen = k.map(|k| choose_keys(probes, rows(s, "weights"), append_keys(s, blocks, rows(s, "key")), k));
            let (extent, run) = if by_token { (Extent::Whole, Some(block)) } else { (blocks, None) };
            let history = append_latents(s, extent, rows(s, "latent").reshape(&[2, 96]));
            let attend = Attend { value_width: Some(64), run, is_partial: !by_token, ..Attend::for_width(4) };
            let mixed = attend.over(rows(s, "q").reshape(&[6, 32]), history, chosen);
            if by_token { mixed } else { merge(&[mixed], s.constant(&[0.5])) }
        });
        let name = format!("top {k:?} blocks of {block}, {}, {cache:?}", if by_token { "by token" } else { "as rows" });
        Check { cache, ..Check::new(name, case, tokens, 1e-5) }
    };
    let shapes = [
        (4, Some(5), false, 280, KvCacheType::F16),
        (4, Some(34), true, 280, KvCacheType::Int8),
        (2, None, false, 280, KvCacheType::Int4),
        (128, Some(1), false, 300, KvCacheType::F32),
    ];
    pooled.into_iter().chain(shapes.map(attended)).collect()
}

/// The causal convolution.
pub fn convolutions() -> Vec<Check> {
    let check = |[channels, taps, spacing]: [usize; 3]| {
        let tensors = Tensors::new(7).rows("x", channels).random("taps", &[channels, taps], Format::F32);
        let case = tensors.build(|s| spaced_conv(rows(s, "x"), s.weight("taps"), spacing));
        Check::new(format!("convolution of {channels} channels"), case, 21 * spacing, 1e-6)
    };
    [[1100, 4, 1], [7, 2, 1], [48, 6, 1], [20, 4, 3]].map(check).into()
}

/// The delta rule with a decay for each head and for each row, and the scan without it.
pub fn scans() -> Vec<Check> {
    let check = |(order, [key, value], by_row, has_beta): (HeadOrder, [usize; 2], bool, bool)| {
        let decays: &[usize] = if by_row { &[2, key] } else { &[6] };
        let tensors = Tensors::new(8).rows("q", 2 * key).rows("k", 2 * key).rows("v", 6 * value);
        let case = tensors.rows("decay", decays.iter().product()).rows("beta", 6).build(|s| {
            let [q, k] = ["q", "k"].map(|name| l2_norm(rows(s, name).reshape(&[2, key]), 1e-6));
            let [decay, beta] = ["decay", "beta"].map(|name| (rows(s, name) + 1.5).sigmoid());
            scan(s, [q, k, rows(s, "v").reshape(&[6, value])], decay.reshape(decays), has_beta.then_some(beta), order)
        });
        Check::new(format!("scan, {order:?}, {key} by {value}, decays {decays:?}, beta {has_beta}"), case, 37, 2e-6)
    };
    let forms = [
        (HeadOrder::Tiled, [128, 48], false, true),
        (HeadOrder::Grouped, [12, 16], false, true),
        (HeadOrder::Tiled, [6, 10], false, true),
        (HeadOrder::Tiled, [40, 32], true, true),
        (HeadOrder::Grouped, [36, 16], false, false),
    ];
    forms.map(check).into()
}
