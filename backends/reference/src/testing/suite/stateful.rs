//! The cases of the anchors that have state.

use tensorweld_formats::Format;
use tensorweld_graph::Extent;
use tensorweld_ops::{Attend, HeadOrder, append, append_keys, append_latents, append_within, attend, choose_keys};
use tensorweld_ops::{append_over, earlier_in_step, l2_norm, merge, pool, scan, spaced_conv};

use crate::testing::{Check, Tensors, rows};
use tensorweld_codegen::KvCacheType;

/// One case of latent attention. Without `top_k`, there is no indexer.
struct LatentCase {
    heads: usize,
    latent_dim: usize,
    value_dim: usize,
    top_k: Option<usize>,
    tokens: usize,
    cache: KvCacheType,
}

/// One case of attention within a sliding window.
struct WindowCase {
    window: usize,
    has_latents: bool,
    tokens: usize,
    cache: KvCacheType,
}

/// One case of attention as DFlash or a vision tower has it.
struct WholeBatchCase {
    head_dim: usize,
    extent: Extent,
    reach: Option<usize>,
    sees_ahead: bool,
}

/// One case of attention over a cache of blocks: to their pooled rows, or `by_token` to the tokens of the chosen ones.
struct BlockCase {
    block: usize,
    top_k: Option<usize>,
    by_token: bool,
    tokens: usize,
    cache: KvCacheType,
}

/// One case of the scan.
struct ScanCase {
    order: HeadOrder,
    key_dim: usize,
    value_dim: usize,
    decays_by_row: bool,
    has_beta: bool,
}

/// Attention across pages, and with values beyond half precision, which saturate in the KV cache.
pub fn attention() -> Vec<Check> {
    let mut checks = Vec::new();
    for [heads, kv_heads, key_dim, value_dim] in
        [[6, 2, 64, 64], [2, 2, 20, 72], [5, 1, 32, 128], [6, 1, 256, 256], [3, 3, 6, 7]]
    {
        let quantised = match key_dim {
            20 | 256 => Some(KvCacheType::Int4),
            64 | 6 => Some(KvCacheType::Int8),
            _ => None,
        };
        for cache in [KvCacheType::F16, KvCacheType::F32].into_iter().chain(quantised) {
            let tensors = Tensors::new(5)
                .rows("q", heads * key_dim)
                .rows("k", kv_heads * key_dim)
                .rows("v", kv_heads * value_dim);
            let case = tensors.build(|s| {
                let keys = rows(s, "k").reshape(&[kv_heads, key_dim]);
                let values = rows(s, "v").reshape(&[kv_heads, value_dim]);
                let attend = Attend { skips_first: key_dim == 32, ..Attend::for_width(key_dim) };
                attend.over(rows(s, "q").reshape(&[heads, key_dim]) * 12.0, append(s, keys, values), None)
            });
            checks
                .push(Check { cache, ..Check::new(format!("{heads} heads of {key_dim}, {cache:?}"), case, 135, 1e-5) });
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
    let check = |LatentCase { heads, latent_dim, value_dim, top_k, tokens, cache }| {
        let tensors = Tensors::new(13).rows("q", heads * latent_dim).rows("latent", latent_dim);
        // Matrix units take only the second dimension.
        let indexer_dim = if heads == 4 { 20 } else { 32 };
        let case =
            tensors.whole_rows("probe", 9 * indexer_dim).whole_rows("weights", 9).whole_rows("key", indexer_dim).build(
                |s| {
                    let probes = rows(s, "probe").reshape(&[9, indexer_dim]);
                    let weights = rows(s, "weights");
                    let chosen =
                        top_k.map(|k| choose_keys(probes, weights, append_keys(s, Extent::Whole, rows(s, "key")), k));
                    let queries = rows(s, "q").reshape(&[heads, latent_dim]);
                    let history = append_latents(s, Extent::Whole, rows(s, "latent"));
                    let value_width = Some(value_dim);
                    Attend { scale: 0.7, value_width, skips_first: top_k.is_none(), ..Attend::default() }
                        .over(queries, history, chosen)
                },
            );
        Check {
            cache,
            ..Check::new(format!("{heads} heads on latents of {latent_dim}, top {top_k:?}"), case, tokens, 1e-5)
        }
    };
    let shapes = [
        LatentCase { heads: 4, latent_dim: 160, value_dim: 128, top_k: Some(16), tokens: 140, cache: KvCacheType::F16 },
        LatentCase { heads: 3, latent_dim: 22, value_dim: 9, top_k: Some(150), tokens: 290, cache: KvCacheType::F32 },
        LatentCase { heads: 11, latent_dim: 48, value_dim: 32, top_k: Some(70), tokens: 200, cache: KvCacheType::F16 },
        LatentCase { heads: 66, latent_dim: 72, value_dim: 64, top_k: None, tokens: 135, cache: KvCacheType::F16 },
        LatentCase { heads: 4, latent_dim: 160, value_dim: 128, top_k: None, tokens: 135, cache: KvCacheType::Int4 },
    ];
    shapes.map(check).into()
}

/// Windows of keys and values and of latents, with sinks. The long sequences go round their ring buffers.
pub fn windows() -> Vec<Check> {
    let check = |WindowCase { window, has_latents, tokens, cache }| {
        let tensors = Tensors::new(15).rows("q", 4 * 32).rows("k", 2 * 32).rows("v", 2 * 32);
        let case = tensors.random("sinks", &[4], Format::F32).build(|s| {
            let [keys, values] = ["k", "v"].map(|name| rows(s, name).reshape(&[2, 32]));
            let extent = Extent::Window(window);
            let history =
                if has_latents { append_latents(s, extent, keys) } else { append_within(s, extent, keys, values) };
            let attend = Attend { value_width: has_latents.then_some(32), is_partial: true, ..Attend::for_width(1) };
            merge(&[attend.over(rows(s, "q").reshape(&[4, 32]), history, None)], s.weight("sinks") * 4.0)
        });
        let name = format!("a window of {window} {}, {cache:?}", if has_latents { "latents" } else { "keys" });
        Check { cache, ..Check::new(name, case, tokens, 1e-5) }
    };
    let shapes = [
        WindowCase { window: 1, has_latents: false, tokens: 70, cache: KvCacheType::F32 },
        WindowCase { window: 65, has_latents: false, tokens: 600, cache: KvCacheType::F16 },
        WindowCase { window: 130, has_latents: false, tokens: 200, cache: KvCacheType::Int8 },
        WindowCase { window: 20, has_latents: true, tokens: 600, cache: KvCacheType::F16 },
        WindowCase { window: 130, has_latents: true, tokens: 200, cache: KvCacheType::Int4 },
    ];
    shapes.map(check).into()
}

/// What DFlash and vision towers do: attention to the whole batch, windows on a KV cache that is kept whole, one cache
/// for two layers, and rows from earlier in the batch. Gemma's attention to whole images follows.
pub fn whole_batches() -> Vec<Check> {
    let check = |WholeBatchCase { head_dim, extent, reach, sees_ahead }| {
        let case =
            Tensors::new(18).rows("q", 4 * head_dim).rows("k", 2 * head_dim).rows("v", 2 * head_dim).build(|s| {
                let [keys, values] = ["k", "v"].map(|name| rows(s, name).reshape(&[2, head_dim]));
                let queries = rows(s, "q");
                let attend = Attend { sees_ahead, reach, ..Attend::for_width(4) };
                let history = append_within(s, extent, keys, values);
                let mixed = attend.over(queries.reshape(&[4, head_dim]), history, None);
                if head_dim == 72 {
                    return attend.over(mixed, append_over(s, history, values, keys), None);
                }
                if sees_ahead { mixed.flatten() + earlier_in_step(queries, 2) } else { mixed }
            });
        let name = format!("heads of {head_dim} in {extent:?} within {reach:?}, ahead {sees_ahead}");
        Check { cache: KvCacheType::F16, depends_on_batches: sees_ahead, ..Check::new(name, case, 140, 1e-5) }
    };
    [
        WholeBatchCase { head_dim: 72, extent: Extent::Whole, reach: None, sees_ahead: true },
        WholeBatchCase { head_dim: 32, extent: Extent::Window(70), reach: None, sees_ahead: true },
        WholeBatchCase { head_dim: 32, extent: Extent::Whole, reach: Some(20), sees_ahead: false },
    ]
    .map(check)
    .into_iter()
    .chain(whole_images())
    .collect()
}

/// Attention that is bidirectional within images, over a whole KV cache and over a window that is shorter than an image.
fn whole_images() -> [Check; 2] {
    let check = |extent| {
        let case = Tensors::new(19).rows("q", 128).rows("k", 64).rows("v", 64).build(|s| {
            let [keys, values] = ["k", "v"].map(|name| rows(s, name).reshape(&[2, 32]));
            let attend = Attend { sees_whole_images: true, ..Attend::for_width(4) };
            attend.over(rows(s, "q").reshape(&[4, 32]), append_within(s, extent, keys, values), None)
        });
        let name = format!("whole images in {extent:?}");
        Check { cache: KvCacheType::F16, depends_on_batches: true, ..Check::new(name, case, 140, 1e-5) }
    };
    [Extent::Whole, Extent::Window(30)].map(check)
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
    let attended = |BlockCase { block, top_k, by_token, tokens, cache }| {
        let tensors = Tensors::new(17).rows("q", 6 * 32).rows("latent", 2 * 96);
        let case = tensors.whole_rows("probe", 3 * 32).whole_rows("weights", 3).whole_rows("key", 32).build(|s| {
            let probes = rows(s, "probe").reshape(&[3, 32]);
            let blocks = Extent::Blocks(block);
            let chosen =
                top_k.map(|k| choose_keys(probes, rows(s, "weights"), append_keys(s, blocks, rows(s, "key")), k));
            let (extent, run) = if by_token { (Extent::Whole, Some(block)) } else { (blocks, None) };
            let history = append_latents(s, extent, rows(s, "latent").reshape(&[2, 96]));
            let attend = Attend { value_width: Some(64), run, is_partial: !by_token, ..Attend::for_width(4) };
            let mixed = attend.over(rows(s, "q").reshape(&[6, 32]), history, chosen);
            if by_token { mixed } else { merge(&[mixed], s.constant(&[0.5])) }
        });
        let name =
            format!("top {top_k:?} blocks of {block}, {}, {cache:?}", if by_token { "by token" } else { "as rows" });
        Check { cache, ..Check::new(name, case, tokens, 1e-5) }
    };
    let shapes = [
        BlockCase { block: 4, top_k: Some(5), by_token: false, tokens: 280, cache: KvCacheType::F16 },
        BlockCase { block: 4, top_k: Some(34), by_token: true, tokens: 280, cache: KvCacheType::Int8 },
        BlockCase { block: 2, top_k: None, by_token: false, tokens: 280, cache: KvCacheType::Int4 },
        BlockCase { block: 128, top_k: Some(1), by_token: false, tokens: 300, cache: KvCacheType::F32 },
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
    let check = |ScanCase { order, key_dim, value_dim, decays_by_row, has_beta }| {
        let decays: &[usize] = if decays_by_row { &[2, key_dim] } else { &[6] };
        let tensors = Tensors::new(8).rows("q", 2 * key_dim).rows("k", 2 * key_dim).rows("v", 6 * value_dim);
        let case = tensors.rows("decay", decays.iter().product()).rows("beta", 6).build(|s| {
            let [q, k] = ["q", "k"].map(|name| l2_norm(rows(s, name).reshape(&[2, key_dim]), 1e-6));
            let [decay, beta] = ["decay", "beta"].map(|name| (rows(s, name) + 1.5).sigmoid());
            scan(
                s,
                [q, k, rows(s, "v").reshape(&[6, value_dim])],
                decay.reshape(decays),
                has_beta.then_some(beta),
                order,
            )
        });
        Check::new(
            format!("scan, {order:?}, {key_dim} by {value_dim}, decays {decays:?}, beta {has_beta}"),
            case,
            37,
            2e-6,
        )
    };
    let forms = [
        ScanCase { order: HeadOrder::Tiled, key_dim: 128, value_dim: 48, decays_by_row: false, has_beta: true },
        ScanCase { order: HeadOrder::Grouped, key_dim: 12, value_dim: 16, decays_by_row: false, has_beta: true },
        ScanCase { order: HeadOrder::Tiled, key_dim: 6, value_dim: 10, decays_by_row: false, has_beta: true },
        ScanCase { order: HeadOrder::Tiled, key_dim: 40, value_dim: 32, decays_by_row: true, has_beta: true },
        ScanCase { order: HeadOrder::Grouped, key_dim: 36, value_dim: 16, decays_by_row: false, has_beta: false },
    ];
    forms.map(check).into()
}
