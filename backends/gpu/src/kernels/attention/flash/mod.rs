//! Flash attention on NVIDIA's tensor cores, for prefill and decode alike.
//!
//! The kernel is the CUDA template beside this file: `work.cuh` shares out the batch, `producer.cuh` stages keys and
//! values in shared memory, and `consumer.cuh` has the arithmetic and the order of its sums. Queries, keys, values and
//! attention weights are halves, and all sums are floats. What a token sees and how the KV cache is stored come from
//! the [`hooks`].

mod hooks;

use tensorweld_codegen::KvCacheType;
use tensorweld_driver::{Pipeline, Target};

use super::AttentionShape;
use super::cache::FLASH_COLUMNS;
use super::chunks::Chunks;
use super::split::SplitKv;
use crate::definition::{Definition, Kernel, Start};
use crate::kernels::banks::Banking;
use crate::template::{BARRIER_BYTES, Template, Wgmma};

/// The most rows of a batch that is taken to be mostly decoding. Split-KV pays for every row of such a batch.
const MAX_DECODE_ROWS: usize = 64;
/// The queries of a warp.
const WARP_QUERIES: usize = 16;
/// The warps of a warpgroup. The producers are one warpgroup.
const WARPGROUP_WARPS: usize = 4;
/// The most columns of values whose accumulators fit a warp's registers.
const MAX_SUM_COLUMNS: usize = 256;
/// More stages than this hide no more latency.
const MAX_STAGES: usize = 8;

/// How a cube is shaped for one attention, on one card, in one bucket.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FlashTiling {
    attention: AttentionShape,
    pipeline: Pipeline,
    /// The keys in a stage of the ring. The order of sums depends on it, so it does not depend on the bucket.
    block_keys: usize,
    /// The queries that share those keys.
    tile_queries: usize,
    /// The stages of the ring.
    stages: usize,
}

impl FlashTiling {
    /// Tiles an attention for batches of up to `max_rows` tokens. Returns `None` if it must run on the portable
    /// kernels, which is then so for every bucket.
    pub fn new(attention: AttentionShape, max_rows: usize, target: Target) -> Option<Self> {
        let (pipeline, card) = target.attention.zip(target.card)?;
        if attention.page.element == KvCacheType::F32 || attention.value_width > 2 * MAX_SUM_COLUMNS {
            return None;
        }
        let with_ring = |block_keys: usize, warps: usize| {
            let without_ring = Self { attention, pipeline, block_keys, tile_queries: WARP_QUERIES * warps, stages: 0 };
            let stages = card.shared_bytes.checked_sub(without_ring.shared_bytes())? / without_ring.stage_bytes();
            (stages >= 2).then_some(Self { stages: stages.min(MAX_STAGES), ..without_ring })
        };
        // Without `setmaxnreg`, only a cube of four consumers has the registers for the widest sums.
        let is_wide = attention.value_width > MAX_SUM_COLUMNS;
        let query_warps: &[usize] = match pipeline {
            Pipeline::Warpgroup => &[WARPGROUP_WARPS],
            Pipeline::Warp if is_wide => &[2, 1],
            Pipeline::Warp => &[4, 2, 1],
        };
        let small = query_warps
            .iter()
            .find_map(|&warps| [64, 32, 16].into_iter().find_map(|block_keys| with_ring(block_keys, warps)))?;

        let sharing_tokens = if attention.selected.is_some() || max_rows <= MAX_DECODE_ROWS { 1 } else { max_rows };
        let has_queries = sharing_tokens * attention.group() > small.tile_queries;
        let has_registers = !is_wide && (pipeline == Pipeline::Warpgroup || small.sum_columns() <= MAX_SUM_COLUMNS / 2);
        let large = with_ring(small.block_keys, 2 * WARPGROUP_WARPS).filter(|_| has_queries && has_registers);
        Some(large.unwrap_or(small))
    }

    /// Chooses which rows of a batch of up to `max_rows` tokens use split-KV, within `scratch_bytes`.
    pub fn split(self, max_rows: usize, multiprocessors: usize, scratch_bytes: usize) -> SplitKv {
        // Splitting costs traffic, so it pays only for rows that would leave most of the card idle.
        let tiles = multiprocessors / 3 / self.attention.page.heads;
        let tokens =
            if self.attention.selected.is_some() { tiles } else { tiles * self.tile_queries / self.attention.group() };
        SplitKv::new(
            self.attention,
            Chunks::coarse(self.attention),
            max_rows,
            tokens.max(MAX_DECODE_ROWS),
            scratch_bytes,
        )
    }

    /// The columns of a staged key. Latents have no stage of keys.
    fn staged_key_columns(self) -> usize {
        self.attention.page.key_width.next_multiple_of(FLASH_COLUMNS)
    }

    /// The columns of a staged value, or of a whole latent.
    fn staged_value_columns(self) -> usize {
        self.attention.page.value_width.next_multiple_of(FLASH_COLUMNS)
    }

    /// The zeros before a query, which line it up with the key inside a latent.
    fn query_padding(self) -> usize {
        self.attention.key_start() % FLASH_COLUMNS
    }

    /// The columns of a staged query, with its padding.
    fn query_columns(self) -> usize {
        (self.query_padding() + self.attention.key_width).next_multiple_of(FLASH_COLUMNS)
    }

    /// The warps that share out the values of the same queries.
    fn value_parts(self) -> usize {
        self.attention.value_width.div_ceil(MAX_SUM_COLUMNS)
    }

    /// The columns of values that a warp sums.
    fn sum_columns(self) -> usize {
        self.attention.value_width.next_multiple_of(FLASH_COLUMNS) / self.value_parts()
    }

    fn consumer_warps(self) -> usize {
        self.tile_queries / WARP_QUERIES * self.value_parts()
    }

    /// Whether registers have space for the total of earlier chunks beside the accumulators of the current one.
    fn keeps_totals(self) -> bool {
        let has_many_registers = self.pipeline == Pipeline::Warpgroup || self.consumer_warps() <= WARPGROUP_WARPS;
        self.sum_columns() <= MAX_SUM_COLUMNS / if has_many_registers { 2 } else { 4 }
    }

    /// The size of a stage, which holds one block's keys, values or latents.
    fn stage_bytes(self) -> usize {
        2 * self.block_keys * self.staged_key_columns().max(self.staged_value_columns())
    }

    fn shared_bytes(self) -> usize {
        BARRIER_BYTES + 2 * self.tile_queries * self.query_columns() + self.stages * self.stage_bytes()
    }
}

/// The flash attention kernel. Its buffers are the batch table, the anchor's operands, the result unless every row is
/// split, and scratch.
#[derive(Debug)]
pub(crate) struct FlashAttention {
    pub tiling: FlashTiling,
    pub pages: Banking,
    pub split: SplitKv,
}

impl FlashAttention {
    /// The cubes on the y axis, for up to `max_rows` tokens in sequences of up to `pages`. Any number gives the same
    /// results.
    pub fn cubes(&self, max_rows: usize, pages: usize, multiprocessors: usize) -> usize {
        let attention = self.tiling.attention;
        let tiles = max_rows * attention.page.heads * attention.group().div_ceil(self.tiling.tile_queries);
        // The work items of a prefill differ most in length, and the card balances cubes better than a cube can its
        // items.
        let waves = if max_rows <= MAX_DECODE_ROWS { 1 } else { 4 };
        (waves * multiprocessors).min(tiles * self.split.chunks_within(pages))
    }

    /// The members of the template's `Shape`.
    fn constants(&self) -> Vec<(&'static str, usize)> {
        let tiling = self.tiling;
        let attention = tiling.attention;
        vec![
            ("KV_HEADS", attention.page.heads),
            ("GROUP", attention.group()),
            ("KEY_WIDTH", attention.key_width),
            ("VALUE_WIDTH", attention.value_width),
            ("TRAILER", attention.settings.trailer()),
            ("HAS_LATENTS", attention.has_latents().into()),
            ("HAS_LISTS", attention.selected.is_some().into()),
            ("HIDES_EARLY_KEYS", (attention.settings.skips_first || attention.window().is_some()).into()),
            ("IS_QUANTISED", attention.page.element.is_quantised().into()),
            ("QUANTISED_GROUP", KvCacheType::GROUP),
            ("SPLITS_ALL", self.split.splits_every_row().into()),
            ("QUERY_PADDING", tiling.query_padding()),
            ("QUERY_COLUMNS", tiling.query_columns()),
            ("STAGED_KEY_COLUMNS", tiling.staged_key_columns()),
            ("STAGED_VALUE_COLUMNS", tiling.staged_value_columns()),
            ("SUM_COLUMNS", tiling.sum_columns()),
            ("KEEPS_TOTALS", tiling.keeps_totals().into()),
            ("TILE_QUERIES", tiling.tile_queries),
            ("CONSUMER_WARPS", tiling.consumer_warps()),
            ("BLOCK_KEYS", tiling.block_keys),
            ("STAGES", tiling.stages),
            ("STAGE_BYTES", tiling.stage_bytes()),
            ("BARRIER_BYTES", BARRIER_BYTES),
        ]
    }
}

impl Kernel for FlashAttention {
    fn name(&self) -> &'static str {
        if self.split.splits_every_row() { "flash_attention_split_kv" } else { "flash_attention" }
    }

    fn describe(&self) -> String {
        let FlashTiling { pipeline, block_keys, tile_queries, stages, .. } = self.tiling;
        let rows = if self.split.splits_every_row() { "every row" } else { "short segments" };
        format!("{tile_queries} queries by {block_keys} keys, {stages} stages, split-KV for {rows}, by {pipeline}")
    }

    fn start(&self) -> Start {
        Start::WaitsInBody
    }

    fn template(&self) -> Option<Template> {
        let tiling = self.tiling;
        Some(Template {
            pipeline: tiling.pipeline,
            instructions: vec![Wgmma::Shared(tiling.block_keys), Wgmma::Transposed(tiling.sum_columns())],
            headers: vec![
                include_str!("work.cuh"),
                include_str!("producer.cuh"),
                include_str!("consumer.cuh"),
                include_str!("kernel.cuh"),
            ],
            units: 32 * (tiling.consumer_warps() + WARPGROUP_WARPS),
            shared_bytes: tiling.shared_bytes(),
        })
    }

    fn define(&self, definition: &mut Definition) {
        hooks::define(definition, self.split, self.pages);
        definition.constants("Shape", &self.constants());
        definition.statement("flash_attention<Shape>(hooks);");
    }
}
