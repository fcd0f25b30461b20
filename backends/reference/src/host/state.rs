//! The KV cache and the other state of sequences, in system memory.
//!
//! A slot is one buffer with the windows and the recent and recurrent state of every layer. A page is one buffer with
//! every other cache's rows for [`PAGE_TOKENS`](tensorweld_graph::PAGE_TOKENS) tokens. The runtime decides which
//! sequence has which.

use std::collections::HashMap;
use std::ops::Range;

use half::f16;
use smallvec::SmallVec;
use tensorweld_graph::{Batch, Graph, MAX_DRAFT_TOKENS, NodeId, RowStore, Segment, State, StateKind, StateRef};

use super::{HeadLayout, QuantisedLayout, TILE, log};
use tensorweld_codegen::{Buffer, KvCacheType};
use tensorweld_codegen::{Fused, Memory, Result, StateItem, take_state};

/// Where each declared state lies in a slot or a page.
#[derive(Debug, Clone)]
pub struct StateLayout {
    /// The element type of the KV cache.
    pub cache: KvCacheType,
    /// The bytes that a sequence needs whatever its length.
    pub slot_bytes: usize,
    /// The bytes for each [`PAGE_TOKENS`](tensorweld_graph::PAGE_TOKENS) tokens.
    pub page_bytes: usize,
    batch: usize,
    /// Each declaration with its bytes, in a page if it grows and otherwise in a slot.
    places: HashMap<NodeId, (State, Range<usize>)>,
}

impl StateLayout {
    /// Lays out these of a graph's declarations, for batches of up to `batch` tokens.
    pub fn of(graph: &Graph, states: impl Iterator<Item = (NodeId, State)>, cache: KvCacheType, batch: usize) -> Self {
        let mut layout = Self { cache, slot_bytes: 0, page_bytes: 0, batch, places: HashMap::new() };
        for (id, state) in states {
            let width = state.shape.width();
            let heads = state.shape.width() / state.shape.last();
            let floats = |head: HeadLayout| head.rows() * TILE * cache.of(state).bits() / 8;
            let page_bytes =
                |head| heads * QuantisedLayout::of(state, cache).map_or(floats(head), QuantisedLayout::bytes);
            let log_words = || graph.users(id).map(|user| log::words(&graph.input_types(user))).sum::<usize>();
            let bytes = match (HeadLayout::of(state), state.kind) {
                (Some(head), _) => state.extent().ring_pages(batch).unwrap_or(1) * page_bytes(head),
                (None, StateKind::Recent { rows }) => (rows + MAX_DRAFT_TOKENS) * width * 4,
                (None, _) => (width + log_words()) * 4,
            };
            let end = if state.grows() { &mut layout.page_bytes } else { &mut layout.slot_bytes };
            layout.places.insert(id, (state, *end..*end + bytes));
            *end += bytes.next_multiple_of(64);
        }
        layout
    }

    /// The bytes that the state of these steps takes, with none for weights or activations.
    pub fn memory(fused: &Fused, cache: KvCacheType, batch: usize) -> Memory {
        let graph = &fused.graph;
        let all = Self::of(graph, fused.states(), cache, batch);
        let drafter = Self::of(graph, fused.states().filter(|&(id, _)| graph.is_draft_state(id)), cache, batch);
        Memory { slot: all.slot_bytes, page: all.page_bytes, draft_page: drafter.page_bytes, ..Memory::default() }
    }
}

/// The slots and pages that exist so far.
pub struct HostState {
    layout: StateLayout,
    slots: Vec<Buffer>,
    pages: Vec<Buffer>,
}

impl HostState {
    /// Storage with no slot and no page yet.
    pub fn new(layout: StateLayout) -> Self {
        Self { layout, slots: Vec::new(), pages: Vec::new() }
    }

    /// Allocates slots and pages until there are at least this many.
    pub fn reserve(&mut self, slots: usize, pages: usize) -> Result<()> {
        while self.slots.len() < slots {
            self.slots.push(Buffer::new(self.layout.slot_bytes, "a sequence's recurrent state")?);
        }
        while self.pages.len() < pages {
            self.pages.push(Buffer::new(self.layout.page_bytes, "a page of the KV cache")?);
        }
        Ok(())
    }

    /// Zeroes the slots of the sequences that begin in this batch, apart from their windows.
    pub fn begin(&mut self, batch: &Batch) {
        for segment in batch.segments().iter().filter(|segment| segment.position == 0) {
            for (_, bytes) in self.layout.places.values().filter(|(state, _)| HeadLayout::of(*state).is_none()) {
                self.slots[segment.slot].view_mut::<u8>()[bytes.clone()].fill(0);
            }
        }
    }

    /// The slots or the pages, the index among them, and the size of each.
    fn find(&mut self, item: StateItem) -> (&mut [Buffer], usize, usize) {
        match item {
            StateItem::Slot(index) => (&mut self.slots, index, self.layout.slot_bytes),
            StateItem::Page(index) => (&mut self.pages, index, self.layout.page_bytes),
        }
    }

    /// Copies a slot to another slot, or a page to another page.
    pub fn copy(&mut self, from: StateItem, to: usize) {
        let (buffers, from, _) = self.find(from);
        let [from, to] = buffers.get_disjoint_mut([from, to]).expect("both are reserved, and they differ");
        to.view_mut::<u8>().copy_from_slice(from.view());
    }

    /// Appends the bytes of a slot or a page to `out`.
    pub fn read(&mut self, item: StateItem, out: &mut Vec<u8>) {
        let (buffers, index, size) = self.find(item);
        out.extend_from_slice(&buffers[index].view()[..size]);
    }

    /// Fills a slot or a page from the front of `bytes`.
    pub fn write(&mut self, item: StateItem, bytes: &mut &[u8]) -> Result<()> {
        let (buffers, index, size) = self.find(item);
        buffers[index].view_mut()[..size].copy_from_slice(take_state(bytes, size)?);
        Ok(())
    }

    /// The storage of one declaration.
    #[inline]
    pub fn view(&mut self, declaration: NodeId) -> StateView<'_> {
        let (state, bytes) = self.layout.places[&declaration].clone();
        let buffers = if state.grows() { &mut self.pages } else { &mut self.slots };
        let ring = state.extent().ring_pages(self.layout.batch);
        StateView { state, cache: self.layout.cache.of(state), ring, buffers, bytes }
    }
}

/// One sequence's slot and page table.
#[derive(Clone, Copy)]
pub struct Pages<'a> {
    slot: usize,
    table: &'a [u32],
}

impl<'a> Pages<'a> {
    /// The slot and the page table of one of a batch's segments.
    #[inline]
    pub fn of(batch: &'a Batch, segment: &Segment) -> Self {
        Self { slot: segment.slot, table: batch.pages(segment) }
    }
}

/// One declaration's part of every page, or of every slot.
pub struct StateView<'a> {
    /// The declaration.
    pub state: State,
    /// The element type of this declaration, if it is a KV cache.
    pub cache: KvCacheType,
    /// The number of pages in its ring buffer, if it is a sliding window.
    ring: Option<usize>,
    buffers: &'a mut [Buffer],
    bytes: Range<usize>,
}

impl StateView<'_> {
    /// The buffer and the bytes of a sequence's page of this index.
    #[inline]
    fn locate(&self, pages: Pages<'_>, page_index: usize) -> (usize, Range<usize>) {
        let Some(ring) = self.ring else {
            return (pages.table[page_index] as usize, self.bytes.clone());
        };
        let size = self.bytes.len() / ring;
        let start = self.bytes.start + page_index % ring * size;
        (pages.slot, start..start + size)
    }

    /// This declaration's part of a sequence's page of this index.
    pub fn page<T: bytemuck::Pod>(&self, pages: Pages<'_>, page_index: usize) -> &[T] {
        let (buffer, bytes) = self.locate(pages, page_index);
        bytemuck::cast_slice(&self.buffers[buffer].view::<u8>()[bytes])
    }

    /// This declaration's part of a sequence's page of this index, to be written.
    pub fn page_mut<T: bytemuck::Pod>(&mut self, pages: Pages<'_>, page_index: usize) -> &mut [T] {
        let (buffer, bytes) = self.locate(pages, page_index);
        bytemuck::cast_slice_mut(&mut self.buffers[buffer].view_mut::<u8>()[bytes])
    }

    /// This declaration's part of a slot. In recent state, position `p` is row `p` modulo their number.
    fn slot_mut(&mut self, slot: usize) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.buffers[slot].view_mut::<u8>()[self.bytes.clone()])
    }

    /// Each of these segments with its part of its slot, in the order of the slots.
    pub fn slots_mut<'s>(&'s mut self, segments: &'s [Segment]) -> impl Iterator<Item = (&'s Segment, &'s mut [f32])> {
        let bytes = &self.bytes;
        let mut by_slot = SmallVec::<[&Segment; 32]>::from_iter(segments);
        by_slot.sort_unstable_by_key(|segment| segment.slot);
        let mut buffers = self.buffers.iter_mut();
        let mut next_slot = 0;
        by_slot.into_iter().map(move |segment| {
            let skipped = segment.slot - std::mem::replace(&mut next_slot, segment.slot + 1);
            let buffer = buffers.nth(skipped).expect("the slot is reserved");
            (segment, bytemuck::cast_slice_mut(&mut buffer.view_mut::<u8>()[bytes.clone()]))
        })
    }

    /// The layout of its pages, if it is a quantised KV cache.
    #[inline]
    pub fn quantised(&self) -> Option<QuantisedLayout> {
        QuantisedLayout::of(self.state, self.cache)
    }

    /// A slot's recurrent value, and its [log] of draft tokens.
    pub fn value_and_log(&mut self, slot: usize) -> (&mut [f32], &mut [f32]) {
        let width = self.state.shape.width();
        self.slot_mut(slot).split_at_mut(width)
    }

    /// Lends one segment's share of paged or recent state to a reference.
    pub fn lend(&mut self, batch: &Batch, segment: &Segment, reference: impl FnOnce(StateRef<'_>)) {
        match HeadLayout::of(self.state) {
            Some(head) => reference(StateRef::Rows(&mut Paged { view: self, head, pages: Pages::of(batch, segment) })),
            None => reference(StateRef::Rows(&mut Ring(self.slot_mut(segment.slot)))),
        }
    }
}

/// Recent state, as a ring buffer indexed by position.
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

/// One sequence's KV cache, as a reference reads and writes it.
struct Paged<'v, 'a> {
    view: &'v mut StateView<'a>,
    head: HeadLayout,
    pages: Pages<'v>,
}

impl Paged<'_, '_> {
    /// Which page has a position's row, and the row's index there.
    fn locate(&self, position: usize) -> (usize, usize) {
        let extent = self.view.state.extent();
        extent.locate(position / extent.block())
    }

    /// The index in a page of floats of one element of a row.
    fn index(&self, token: usize, element: usize) -> usize {
        let width = self.view.state.shape.last();
        element / width * self.head.rows() * TILE + self.head.index(token, element % width)
    }
}

impl RowStore for Paged<'_, '_> {
    fn read(&self, position: usize, row: &mut [f32]) {
        let (page_index, token) = self.locate(position);
        let Self { view, pages, .. } = self;
        for (element, value) in row.iter_mut().enumerate() {
            *value = match (view.quantised(), view.state.shape.last()) {
                (Some(quantised), width) => {
                    let head =
                        &view.page(*pages, page_index)[element / width * quantised.bytes()..][..quantised.bytes()];
                    quantised.read(head, token, element % width)
                }
                _ if view.cache == KvCacheType::F16 => {
                    view.page::<f16>(*pages, page_index)[self.index(token, element)].to_f32()
                }
                _ => view.page::<f32>(*pages, page_index)[self.index(token, element)],
            };
        }
    }

    fn write(&mut self, position: usize, row: &[f32]) {
        if !self.view.state.extent().has_row_at(position) {
            return;
        }
        let (page_index, token) = self.locate(position);
        let pages = self.pages;
        if let Some(quantised) = self.view.quantised() {
            let heads = row.chunks(self.view.state.shape.last());
            for (head, page) in heads.zip(self.view.page_mut(pages, page_index).chunks_mut(quantised.bytes())) {
                let (key, value) = head.split_at(quantised.head.key_width);
                quantised.write(page, token, key, value);
            }
            return;
        }
        for (element, &value) in row.iter().enumerate() {
            let index = self.index(token, element);
            match self.view.cache {
                KvCacheType::F16 => {
                    self.view.page_mut(pages, page_index)[index] = f16::from_f32(value).clamp(f16::MIN, f16::MAX)
                }
                _ => self.view.page_mut(pages, page_index)[index] = value,
            }
        }
    }
}
