//! What flash attention's template asks of the model and the step, answered by the code that the portable kernels use.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;
use tensorweld_driver::Access;

use crate::definition::Definition;
use crate::kernels::attention::cache::{Cache, CacheExpand};
use crate::kernels::attention::chunks::{chunk_of, chunk_start};
use crate::kernels::attention::softmax::{Summary, SummaryExpand};
use crate::kernels::attention::split::{SplitKv, is_split, partial_at, segment_chunks};
use crate::kernels::attention::visible::{Lists, visible_keys};
use crate::kernels::banks::Banking;
use crate::kernels::table::{Table, TableExpand};

/// The members of the C++ value `hooks`, as they are defined.
struct Hooks<'a> {
    definition: &'a mut Definition,
    names: Vec<&'static str>,
}

/// Declares the kernel's buffers, and defines the C++ value `hooks`.
pub(super) fn define(definition: &mut Definition, split: SplitKv, pages: Banking) {
    let attention = split.attention();
    let table = Table::declare(definition);
    let queries = definition.buffer::<f32>(Access::Read);
    let cache = Cache::declare(definition, attention.page, pages, Access::Read);
    let lists = Lists::declare(definition, &table, attention);
    let results = (!split.takes_all_rows()).then(|| definition.buffer::<f32>(Access::Write));
    let partials = definition.buffer::<f32>(Access::Write);

    let mut hooks = Hooks { definition, names: Vec::new() };
    hooks.value("queries", &Definition::name_of(&queries));
    hooks.value("results", &results.as_ref().map_or("(float*)nullptr".to_owned(), Definition::name_of));
    hooks.value("partials", &Definition::name_of(&partials));
    hooks.value("scale_in_base_2", &format!("__uint_as_float({}u)", (attention.settings.scale * LOG2_E).to_bits()));
    hooks.describe_step(&table, split);
    hooks.describe_chunks(&table, split);
    hooks.function("locate", "int row, int key, unsigned& page, unsigned& token", |it| {
        let [row, key] = ["row", "key"].map(|name| it.index(name));
        let (page, token) = lists.__expand_locate_method(it.scope(), table.clone(), cache.clone(), row, key);
        it.assign("page", page);
        it.assign("token", token);
    });
    if attention.page.element.is_quantised() {
        hooks.describe_quantised_cache(&cache);
    } else {
        hooks.describe_halves(&cache);
    }

    let members = String::from_iter(hooks.names.iter().map(|name| format!("decltype(hook_{name}) {name}; ")));
    let values = String::from_iter(hooks.names.iter().map(|name| format!("hook_{name}, ")));
    definition.statement(format!("const struct Hooks {{ {members}}} hooks = {{ {values}}};"));
}

impl Hooks<'_> {
    fn value(&mut self, name: &'static str, expression: &str) {
        self.names.push(name);
        self.definition.statement(format!("const auto hook_{name} = {expression};"));
    }

    fn function(&mut self, name: &'static str, parameters: &str, body: impl FnOnce(&mut Definition)) {
        self.names.push(name);
        self.definition.hook(format!("hook_{name}"), parameters, body);
    }

    fn describe_step(&mut self, table: &TableExpand, split: SplitKv) {
        self.function("count_segments", "int& count", |it| {
            let count = table.clone().__expand_segments_method(it.scope());
            it.assign("count", count);
        });
        self.function("segment", "int nth, Segment& segment", |it| {
            let nth = it.index("nth");
            let fields = segment::expand(it.scope(), table.clone(), nth, split);
            it.assign("segment.first_row", fields.first_row);
            it.assign("segment.tokens", fields.tokens);
            it.assign("segment.first_chunk", fields.first_chunk);
            it.assign("segment.end_chunk", fields.end_chunk);
            it.assign("segment.is_split", fields.is_split);
        });
        self.function("visible", "int row, KeyRange& keys", |it| {
            let row = it.index("row");
            let keys = visible_keys::expand(it.scope(), table.clone(), row, split.attention());
            it.assign("keys.first", keys.first);
            it.assign("keys.end", keys.end);
        });
    }

    fn describe_chunks(&mut self, table: &TableExpand, split: SplitKv) {
        self.function("chunk_of", "int key, int& chunk", |it| {
            let key = it.index("key");
            let chunk = chunk_of::expand(it.scope(), key, split.chunks());
            it.assign("chunk", chunk);
        });
        self.function("chunk_start", "int chunk, int& key", |it| {
            let chunk = it.index("chunk");
            let key = chunk_start::expand(it.scope(), chunk, split.chunks());
            it.assign("key", key);
        });
        self.function("partial_at", "int row, int head, int chunk, unsigned& quad", |it| {
            let [row, head, chunk] = ["row", "head", "chunk"].map(|name| it.index(name));
            let quad = partial_at::expand(it.scope(), table.clone(), row, head, chunk, split);
            it.assign("quad", quad);
        });
        self.function(
            "merge",
            "Summary& total, Summary chunk, float& old_share, float& new_share, float& inverse",
            |it| {
                let [total, chunk] = ["total", "chunk"].map(|name| SummaryExpand {
                    max: float(it, &format!("{name}.max")),
                    sum: float(it, &format!("{name}.sum")),
                });
                let merged = total.__expand_merge_method(it.scope(), chunk);
                let inverse = inverse::expand(it.scope(), merged.total.clone());
                assign_float(it, "total.max", merged.total.max);
                assign_float(it, "total.sum", merged.total.sum);
                assign_float(it, "old_share", merged.old_share);
                assign_float(it, "new_share", merged.new_share);
                assign_float(it, "inverse", inverse);
            },
        );
    }

    fn describe_halves(&mut self, cache: &CacheExpand) {
        self.value(
            "page_address",
            &format!("[&](unsigned page) ALWAYS_INLINE {{ return {}; }}", cache.address("page")),
        );
        for (name, is_key) in [("key_at", true), ("value_at", false)] {
            self.function(name, "int head, int token, unsigned& quad", |it| {
                let [head, token] = ["head", "token"].map(|name| it.index(name));
                let quad = cache.clone().__expand_at_method(it.scope(), head, token, 0usize.into(), is_key);
                it.assign("quad", quad);
            });
        }
    }

    fn describe_quantised_cache(&mut self, cache: &CacheExpand) {
        for (name, is_key) in [("read_key_group", true), ("read_value_group", false)] {
            self.function(name, "int page, int head, int token, int group, float* values", |it| {
                let [page, head, token, group] = ["page", "head", "token", "group"].map(|name| it.index(name));
                let values = it.pointer("values");
                cache.clone().__expand_read_group_method(it.scope(), page, head, token, group, values, is_key);
            });
        }
    }
}

/// The value of a C++ expression that is a float.
fn float(definition: &mut Definition, expression: &str) -> NativeExpand<f32> {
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
fn inverse(summary: Summary) -> f32 {
    summary.inverse()
}

/// The fields of the template's type of the same name.
#[derive(CubeType)]
#[allow(dead_code, reason = "only its expansion is read")]
struct Segment {
    first_row: usize,
    tokens: usize,
    first_chunk: usize,
    end_chunk: usize,
    is_split: usize,
}

/// The step's `nth` longest segment.
#[cube]
fn segment(table: &Table, nth: usize, #[comptime] split: SplitKv) -> Segment {
    let first_row = table.start_by_length(nth);
    let chunks = segment_chunks(table, first_row, split);
    let is_split = is_split(table, first_row, split);
    Segment {
        first_row,
        tokens: table.remaining(first_row),
        first_chunk: select(is_split, chunks.first, 0usize),
        end_chunk: select(is_split, chunks.end, 1usize),
        is_split: select(is_split, 1usize, 0usize),
    }
}
