//! Sequence state in system memory.
//!
//! A slot is one buffer with the recent and recurrent state of every layer. A page is one buffer with every layer's rows
//! for [`PAGE_TOKENS`] tokens. The runtime decides which sequence has which.

use std::collections::HashMap;
use std::ops::Range;

use half::f16;
use tensorweld_graph::{Batch, Graph, NodeId, PAGE_TOKENS, RowStore, Segment, State, StateKind, StateRef};

use super::Buffer;
use crate::Result;

/// The width of the matrices that the CPU's product kernels work on.
pub(crate) const TILE: usize = 64;
const _: () = assert!(TILE == PAGE_TOKENS, "a page of keys is one tile");

/// The element type of paged state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheType {
    /// Half precision. Larger values saturate.
    F16,
    /// Single precision.
    F32,
}

impl CacheType {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// One head's part of a page, as rows of [`TILE`] elements, so that attention is two ordinary tile products.
///
/// First come the keys, transposed: a row per key element, a column per token. Then, for each `TILE` elements of the
/// value, a row per token.
#[derive(Debug, Clone, Copy)]
pub(crate) struct HeadLayout {
    pub key_width: usize,
    pub value_width: usize,
}

impl HeadLayout {
    pub fn of(state: State) -> Option<Self> {
        let StateKind::Paged { key_width } = state.kind else { return None };
        let key_width = key_width.min(state.shape.last());
        Some(Self { key_width, value_width: state.shape.last() - key_width })
    }

    pub fn value_tiles(self) -> usize {
        self.value_width.div_ceil(TILE)
    }

    pub fn rows(self) -> usize {
        self.key_width + self.value_tiles() * PAGE_TOKENS
    }

    /// The index of an element of the head's `[key | value]` for a token of the page.
    fn index(self, token: usize, element: usize) -> usize {
        match element.checked_sub(self.key_width) {
            None => element * TILE + token,
            Some(at) => (self.key_width + at / TILE * PAGE_TOKENS + token) * TILE + at % TILE,
        }
    }
}

/// Where each declared state lies in a slot or a page.
#[derive(Debug, Clone)]
pub struct StateLayout {
    /// The element type of pages.
    pub cache: CacheType,
    /// The bytes that a sequence needs whatever its length.
    pub slot_bytes: usize,
    /// The bytes for each [`PAGE_TOKENS`] tokens.
    pub page_bytes: usize,
    places: HashMap<NodeId, (State, Range<usize>)>,
}

impl StateLayout {
    /// Lays out the state that a graph declares.
    pub fn new(graph: &Graph, cache: CacheType) -> Self {
        Self::of(graph.states(), cache)
    }

    /// Lays out these declarations.
    pub fn of(states: impl Iterator<Item = (NodeId, State)>, cache: CacheType) -> Self {
        let mut layout = Self { cache, slot_bytes: 0, page_bytes: 0, places: HashMap::new() };
        for (id, state) in states {
            let (width, heads) = (state.shape.width(), state.shape.width() / state.shape.last());
            let (end, bytes) = match (HeadLayout::of(state), state.kind) {
                (Some(head), _) => (&mut layout.page_bytes, heads * head.rows() * TILE * cache.bytes()),
                (None, StateKind::Recent { rows }) => (&mut layout.slot_bytes, rows * width * 4),
                (None, _) => (&mut layout.slot_bytes, width * 4),
            };
            layout.places.insert(id, (state, *end..*end + bytes));
            *end += bytes.next_multiple_of(64);
        }
        layout
    }
}

/// The slots and pages that exist so far.
pub(crate) struct HostState {
    layout: StateLayout,
    slots: Vec<Buffer>,
    pages: Vec<Buffer>,
}

impl HostState {
    pub fn new(layout: StateLayout) -> Self {
        Self { layout, slots: Vec::new(), pages: Vec::new() }
    }

    pub fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        while self.slots.len() < slots {
            self.slots.push(Buffer::new(self.layout.slot_bytes, "a sequence's recurrent state")?);
        }
        while self.pages.len() < pages {
            self.pages.push(Buffer::new(self.layout.page_bytes, "a page of the key-value cache")?);
        }
        Ok(())
    }

    /// Zeroes the slots of the sequences that begin in this batch.
    pub fn begin(&mut self, batch: &Batch) {
        for segment in batch.segments().iter().filter(|segment| segment.position == 0) {
            self.slots[segment.slot].view_mut::<u8>().fill(0);
        }
    }

    /// The storage of one declaration.
    pub fn view(&mut self, declaration: NodeId) -> StateView<'_> {
        let (state, bytes) = self.layout.places[&declaration].clone();
        let buffers = if HeadLayout::of(state).is_some() { &mut self.pages } else { &mut self.slots };
        StateView { state, cache: self.layout.cache, buffers, bytes }
    }
}

/// One declaration's part of every page, or of every slot.
pub(crate) struct StateView<'a> {
    pub state: State,
    pub cache: CacheType,
    buffers: &'a mut [Buffer],
    bytes: Range<usize>,
}

impl StateView<'_> {
    /// Its part of the page or slot of this index. In recent state, position `p` is row `p mod rows`.
    pub fn part<T: bytemuck::Pod>(&self, index: usize) -> &[T] {
        bytemuck::cast_slice(&self.buffers[index].view::<u8>()[self.bytes.clone()])
    }

    pub fn part_mut<T: bytemuck::Pod>(&mut self, index: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.buffers[index].view_mut::<u8>()[self.bytes.clone()])
    }

    /// Lends one segment's share to a reference.
    pub fn lend(&mut self, batch: &Batch, segment: &Segment, reference: impl FnOnce(StateRef<'_>)) {
        match (HeadLayout::of(self.state), self.state.kind) {
            (Some(head), _) => reference(StateRef::Rows(&mut Paged { view: self, head, pages: batch.pages(segment) })),
            (None, StateKind::Recent { .. }) => reference(StateRef::Rows(&mut Ring(self.part_mut(segment.slot)))),
            (None, _) => reference(StateRef::Value(self.part_mut(segment.slot))),
        }
    }
}

struct Ring<'a>(&'a mut [f32]);

impl RowStore for Ring<'_> {
    fn read(&self, position: usize, row: &mut [f32]) {
        row.copy_from_slice(&self.0[position * row.len() % self.0.len()..][..row.len()]);
    }

    fn write(&mut self, position: usize, row: &[f32]) {
        let start = position * row.len() % self.0.len();
        self.0[start..][..row.len()].copy_from_slice(row);
    }
}

struct Paged<'v, 'a> {
    view: &'v mut StateView<'a>,
    head: HeadLayout,
    pages: &'v [u32],
}

impl Paged<'_, '_> {
    /// The page, and the index in it, of one element of a position's row.
    fn locate(&self, position: usize, element: usize) -> (usize, usize) {
        let width = self.view.state.shape.last();
        let within_head = self.head.index(position % PAGE_TOKENS, element % width);
        (self.pages[position / PAGE_TOKENS] as usize, element / width * self.head.rows() * TILE + within_head)
    }
}

impl RowStore for Paged<'_, '_> {
    fn read(&self, position: usize, row: &mut [f32]) {
        for (element, value) in row.iter_mut().enumerate() {
            let (page, at) = self.locate(position, element);
            *value = match self.view.cache {
                CacheType::F16 => self.view.part::<f16>(page)[at].to_f32(),
                CacheType::F32 => self.view.part::<f32>(page)[at],
            };
        }
    }

    fn write(&mut self, position: usize, row: &[f32]) {
        for (element, &value) in row.iter().enumerate() {
            let (page, at) = self.locate(position, element);
            match self.view.cache {
                CacheType::F16 => self.view.part_mut(page)[at] = f16::from_f32(value).clamp(f16::MIN, f16::MAX),
                CacheType::F32 => self.view.part_mut(page)[at] = value,
            }
        }
    }
}
