//! The hooks of flash attention: what its template asks about the model and the batch, answered by the code that the
//! portable kernels use.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;
use tensorweld_driver::Access;

use crate::definition::Definition;
use crate::kernels::attention::cache::{Cache, CacheExpand};
use crate::kernels::attention::chunks::{chunk_of, chunk_start};
use crate::kernels::attention::softmax::{SoftmaxStats, SoftmaxStatsExpand};
use crate::kernels::attention::split::{SplitKv, is_split, partial_at, segment_chunks};
use crate::kernels::attention::visible::{SelectedKeys, visible_keys};
use crate::kernels::banks::Banking;
use crate::kernels::batch_table::{BatchTable, BatchTableExpand};

/// Collects the members of the C++ value `hooks`, as they are defined.
struct HookSet<'a> {
    definition: &'a mut Definition,
    names: Vec<&'static str>,
}

/// Declares the kernel's buffers, and defines the C++ value `hooks`.
pub(super) fn define(definition: &mut Definition, split: SplitKv, pages: Banking) {
    let attention = split.attention();
    let table = BatchTable::declare(definition);
    let queries = definition.buffer::<f32>(Access::Read);
    let cache = Cache::declare(definition, attention.page, pages, Access::Read);
    let selected_keys = SelectedKeys::declare(definition, &table, attention);
    let results = (!split.splits_every_row()).then(|| definition.buffer::<f32>(Access::Write));
    let partials = definition.buffer::<f32>(Access::Write);

    let mut hooks = HookSet { definition, names: Vec::new() };
    hooks.value("queries", &Definition::name_of(&queries));
    hooks.value("results", &results.as_ref().map_or("(float*)nullptr".to_owned(), Definition::name_of));
    hooks.value("partials", &Definition::name_of(&partials));
    hooks.value("scale_in_base_2", &format!("__uint_as_float({}u)", (attention.settings.scale * LOG2_E).to_bits()));
    hooks.describe_batch(&table, split);
    hooks.describe_chunks(&table, split);
    hooks.function("locate", "int row, int key, unsigned& page, unsigned& token", |hook| {
        let [row, key] = ["row", "key"].map(|name| hook.index(name));
        let (page, token) = selected_keys.__expand_locate_method(hook.scope(), table.clone(), cache.clone(), row, key);
        hook.assign("page", page);
        hook.assign("token", token);
    });
    if attention.page.element.is_quantised() {
        hooks.describe_quantised_cache(&cache);
    } else {
        hooks.describe_f16_cache(&cache);
    }

    let members = String::from_iter(hooks.names.iter().map(|name| format!("decltype(hook_{name}) {name}; ")));
    let values = String::from_iter(hooks.names.iter().map(|name| format!("hook_{name}, ")));
    definition.statement(format!("const struct Hooks {{ {members}}} hooks = {{ {values}}};"));
}

impl HookSet<'_> {
    /// Adds a member that is a C++ expression.
    fn value(&mut self, name: &'static str, expression: &str) {
        self.names.push(name);
        self.definition.statement(format!("const auto hook_{name} = {expression};"));
    }

    /// Adds a member that is a lambda.
    fn function(&mut self, name: &'static str, parameters: &str, body: impl FnOnce(&mut Definition)) {
        self.names.push(name);
        self.definition.hook(format!("hook_{name}"), parameters, body);
    }

    /// The hooks that tell the batch's segments, and the keys that a row sees.
    fn describe_batch(&mut self, table: &BatchTableExpand, split: SplitKv) {
        self.function("count_segments", "int& count", |hook| {
            let count = table.clone().__expand_segments_method(hook.scope());
            hook.assign("count", count);
        });
        self.function("segment", "int nth, Segment& segment", |hook| {
            let nth = hook.index("nth");
            let fields = segment::expand(hook.scope(), table.clone(), nth, split);
            hook.assign("segment.first_row", fields.first_row);
            hook.assign("segment.tokens", fields.tokens);
            hook.assign("segment.first_chunk", fields.first_chunk);
            hook.assign("segment.end_chunk", fields.end_chunk);
            hook.assign("segment.is_split", fields.is_split);
        });
        self.function("visible", "int row, KeyRange& keys", |hook| {
            let row = hook.index("row");
            let keys = visible_keys::expand(hook.scope(), table.clone(), row, split.attention());
            hook.assign("keys.first", keys.first);
            hook.assign("keys.end", keys.end);
        });
    }

    /// The hooks that tell where KV chunks and their partial results lie, and that merge two softmaxes.
    fn describe_chunks(&mut self, table: &BatchTableExpand, split: SplitKv) {
        self.function("chunk_of", "int key, int& chunk", |hook| {
            let key = hook.index("key");
            let chunk = chunk_of::expand(hook.scope(), key, split.chunks());
            hook.assign("chunk", chunk);
        });
        self.function("chunk_start", "int chunk, int& key", |hook| {
            let chunk = hook.index("chunk");
            let key = chunk_start::expand(hook.scope(), chunk, split.chunks());
            hook.assign("key", key);
        });
        self.function("partial_at", "int row, int head, int chunk, unsigned& quad", |hook| {
            let [row, head, chunk] = ["row", "head", "chunk"].map(|name| hook.index(name));
            let quad = partial_at::expand(hook.scope(), table.clone(), row, head, chunk, split);
            hook.assign("quad", quad);
        });
        self.function(
            "merge",
            "SoftmaxStats& total, SoftmaxStats chunk, float& old_scale, float& new_scale, float& inverse",
            |hook| {
                let [total, chunk] = ["total", "chunk"].map(|name| SoftmaxStatsExpand {
                    row_max: read_float(hook, &format!("{name}.row_max")),
                    row_sum: read_float(hook, &format!("{name}.row_sum")),
                });
                let merged = total.__expand_merge_method(hook.scope(), chunk);
                let inverse = inverse::expand(hook.scope(), merged.total.clone());
                assign_float(hook, "total.row_max", merged.total.row_max);
                assign_float(hook, "total.row_sum", merged.total.row_sum);
                assign_float(hook, "old_scale", merged.old_scale);
                assign_float(hook, "new_scale", merged.new_scale);
                assign_float(hook, "inverse", inverse);
            },
        );
    }

    /// The hooks that give addresses in an F16 cache, from which the template copies.
    fn describe_f16_cache(&mut self, cache: &CacheExpand) {
        self.value(
            "page_address",
            &format!("[&](unsigned page) ALWAYS_INLINE {{ return {}; }}", cache.address("page")),
        );
        for (name, is_key) in [("key_at", true), ("value_at", false)] {
            self.function(name, "int head, int token, unsigned& quad", |hook| {
                let [head, token] = ["head", "token"].map(|name| hook.index(name));
                let quad =
                    cache.clone().__expand_element_index_method(hook.scope(), head, token, 0usize.into(), is_key);
                hook.assign("quad", quad);
            });
        }
    }

    /// The hooks that dequantise a group of a key or of a value.
    fn describe_quantised_cache(&mut self, cache: &CacheExpand) {
        for (name, is_key) in [("read_key_group", true), ("read_value_group", false)] {
            self.function(name, "int page, int head, int token, int group, float* values", |hook| {
                let [page, head, token, group] = ["page", "head", "token", "group"].map(|name| hook.index(name));
                let values = hook.pointer("values");
                cache.clone().__expand_read_group_method(hook.scope(), page, head, token, group, values, is_key);
            });
        }
    }
}

/// The value of a C++ expression that is a float.
fn read_float(definition: &mut Definition, expression: &str) -> NativeExpand<f32> {
    let bits = definition.index(format!("__float_as_uint({expression})"));
    from_bits::expand(definition.scope(), bits)
}

fn assign_float(definition: &mut Definition, variable: &str, value: NativeExpand<f32>) {
    let pointer = definition.pointer(format!("&{variable}"));
    store::expand(definition.scope(), pointer, value);
}

#[cube]
fn from_bits(bits: usize) -> f32 {
    f32::reinterpret(bits as u32)
}

#[cube]
fn store(to: &mut Array<f32>, value: f32) {
    to[0] = value;
}

#[cube]
fn inverse(stats: SoftmaxStats) -> f32 {
    stats.inverse()
}

/// The fields of the `Segment` of `work.cuh`.
#[derive(CubeType)]
#[allow(dead_code, reason = "only its expansion is read")]
struct Segment {
    first_row: usize,
    tokens: usize,
    first_chunk: usize,
    end_chunk: usize,
    is_split: usize,
}

/// The batch's `nth` longest segment.
#[cube]
fn segment(table: &BatchTable, nth: usize, #[comptime] split: SplitKv) -> Segment {
    let first_row = table.start_by_length(nth);
    let chunks = segment_chunks(table, first_row, split);
    let is_split = is_split(table, first_row, split);
    Segment {
        first_row,
        tokens: table.remaining_in_segment(first_row),
        first_chunk: select(is_split, chunks.first, 0usize),
        end_chunk: select(is_split, chunks.end, 1usize),
        is_split: select(is_split, 1usize, 0usize),
    }
}
