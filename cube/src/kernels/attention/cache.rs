//! The layout of a page of keys and values, and the kernel that appends to it.

use cubecl::prelude::*;
use tensorweld_codegen::CacheType;
use tensorweld_devices::Access;
use tensorweld_formats::Format;
use tensorweld_graph::{PAGE_TOKENS, Rows};

use crate::definition::{Definition, Kernel, Quad, UNITS};
use crate::intrinsics::pack_halves;
use crate::kernels::banks::{Banking, Banks};
use crate::kernels::product::matrix::widen;
use crate::kernels::quads::{quad_of_run, view};
use crate::kernels::table::Table;

type Halves = Vector<u32, Const<2>>;

/// A page holds, for each head, its keys as `[quad, token]` and then its values as `[token, quad]`. So neighbouring
/// units read neighbouring quads when each scores a token, and also when each sums a quad of the values.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PageShape {
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    pub element: CacheType,
}

impl PageShape {
    pub fn bytes(self) -> usize {
        self.heads * self.token_quads() * PAGE_TOKENS * 4 * self.element.bytes()
    }

    pub(super) fn key_quads(self) -> usize {
        self.key_width.div_ceil(4)
    }

    pub(super) fn value_quads(self) -> usize {
        self.value_width.div_ceil(4)
    }

    fn token_quads(self) -> usize {
        self.key_quads() + self.value_quads()
    }
}

/// All pages. The banks of the other element type have no buffers.
#[derive(CubeType)]
pub(super) struct Cache {
    halves: Banks<Halves>,
    floats: Banks<Quad<f32>>,
    #[cube(comptime)]
    shape: PageShape,
}

impl Cache {
    pub fn declare(definition: &mut Definition, shape: PageShape, pages: Banking, access: Access) -> CacheExpand {
        let of = |element| if shape.element == element { pages } else { Banking { banks: 0, ..pages } };
        let halves = Banks::declare(definition, of(CacheType::F16), access);
        CacheExpand { halves, floats: Banks::declare(definition, of(CacheType::F32), access), shape }
    }
}

#[cube]
impl Cache {
    pub fn key_at(&self, head: usize, token: usize, quad: usize) -> usize {
        (head * comptime![self.shape.token_quads()] + quad) * PAGE_TOKENS + token
    }

    pub fn value_at(&self, head: usize, token: usize, quad: usize) -> usize {
        self.key_at(head, token * comptime![self.shape.value_quads()] + quad, comptime![self.shape.key_quads()])
    }

    pub fn read(&self, page: usize, at: usize) -> Quad<f32> {
        if comptime![self.shape.element == CacheType::F16] {
            let words = self.halves.read(page, at);
            widen(words[0], words[1], comptime![Format::F16])
        } else {
            self.floats.read(page, at)
        }
    }

    fn write(&mut self, page: usize, at: usize, quad: Quad<f32>) {
        if comptime![self.shape.element == CacheType::F16] {
            let mut words = Halves::empty();
            words[0] = pack_halves(quad[0], quad[1]);
            words[1] = pack_halves(quad[2], quad[3]);
            self.halves.write(page, at, words);
        } else {
            self.floats.write(page, at, quad);
        }
    }
}

/// Its buffers are the table, the pages, and the keys or the values or both.
#[derive(Debug)]
pub(crate) struct Append {
    pub shape: PageShape,
    pub pages: Banking,
}

impl Append {
    /// For each token.
    pub fn cubes(&self) -> usize {
        (self.shape.heads * self.shape.token_quads()).div_ceil(UNITS)
    }
}

impl Kernel for Append {
    fn name(&self) -> &'static str {
        "append"
    }

    fn describe(&self) -> String {
        format!("{:?} pages, a quad to a unit", self.shape.element)
    }

    fn define(&self, definition: &mut Definition) {
        let table = Table::declare(definition);
        let cache = Cache::declare(definition, self.shape, self.pages, Access::Write);
        let keys = definition.buffer(Access::Read);
        let has_both = self.shape.key_width > 0 && self.shape.value_width > 0;
        let values = if has_both { definition.buffer(Access::Read) } else { keys.clone() };
        append::expand(definition.scope(), table, cache, keys, values, self.shape);
    }
}

#[cube]
#[allow(clippy::collapsible_if, reason = "the outer ones are settled at compile time")]
fn append(
    table: &Table,
    cache: &mut Cache,
    keys: &Array<Quad<f32>>,
    values: &Array<Quad<f32>>,
    #[comptime] shape: PageShape,
) {
    let (row, unit) = (table.own_row(comptime![Rows::Tokens]), CUBE_POS_Y as usize * UNITS + UNIT_POS_X as usize);
    let (key_quads, value_quads) = (comptime![shape.key_quads()], comptime![shape.value_quads()]);
    let (head, nth) = (unit / comptime![shape.token_quads()], unit % comptime![shape.token_quads()]);
    if head < shape.heads {
        let (position, run) = (table.position(row), row * shape.heads + head);
        let (page, token) = (table.page(row, position / PAGE_TOKENS), position % PAGE_TOKENS);
        if comptime![key_quads > 0] {
            if nth < key_quads {
                let at = cache.key_at(head, token, nth);
                cache.write(page, at, quad_of_run::<f32>(&view::<f32>(keys), run, nth, shape.key_width, key_quads));
            }
        }
        if comptime![value_quads > 0] {
            if nth >= key_quads {
                let (nth, values) = (nth - key_quads, view::<f32>(values));
                let at = cache.value_at(head, token, nth);
                cache.write(page, at, quad_of_run::<f32>(&values, run, nth, shape.value_width, value_quads));
            }
        }
    }
}
