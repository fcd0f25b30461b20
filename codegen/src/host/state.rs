//! Sequence state in system memory.
//!
//! A slot is one buffer with the recent and recurrent state of every layer. A page is one buffer with every layer's rows
//! for [`PAGE_TOKENS`] tokens. The runtime decides which sequence has which.

use std::collections::HashMap;
use std::ops::Range;

use half::f16;
use tensorweld_graph::{
    Batch, Graph, MOST_TENTATIVE, NodeId, PAGE_TOKENS, RowStore, Segment, State, StateKind, StateRef,
};

use super::{Buffer, CacheType, Coded, HeadLayout, TILE, log};
use crate::{Item, Result, take_state};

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
        Self::of(graph, graph.states(), cache)
    }

    /// Lays out these of its declarations.
    pub fn of(graph: &Graph, states: impl Iterator<Item = (NodeId, State)>, cache: CacheType) -> Self {
        let mut layout = Self { cache, slot_bytes: 0, page_bytes: 0, places: HashMap::new() };
        for (id, state) in states {
            let (width, heads) = (state.shape.width(), state.shape.width() / state.shape.last());
            let head_bytes =
                |head: HeadLayout| Coded::of(state, cache).map_or(head.rows() * TILE * cache.bits() / 8, Coded::bytes);
            let log_words = || graph.users(id).map(|user| log::words(&graph.input_types(user))).sum::<usize>();
            let (end, bytes) = match (HeadLayout::of(state), state.kind) {
                (Some(head), _) => (&mut layout.page_bytes, heads * head_bytes(head)),
                (None, StateKind::Recent { rows }) => (&mut layout.slot_bytes, (rows + MOST_TENTATIVE) * width * 4),
                (None, _) => (&mut layout.slot_bytes, (width + log_words()) * 4),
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

    /// The slots or the pages, the index among them, and the size of each.
    fn find(&mut self, item: Item) -> (&mut [Buffer], usize, usize) {
        match item {
            Item::Slot(index) => (&mut self.slots, index, self.layout.slot_bytes),
            Item::Page(index) => (&mut self.pages, index, self.layout.page_bytes),
        }
    }

    pub fn copy(&mut self, from: Item, to: usize) {
        let (buffers, from, _) = self.find(from);
        let [from, to] = buffers.get_disjoint_mut([from, to]).expect("both are reserved, and they differ");
        to.view_mut::<u8>().copy_from_slice(from.view());
    }

    pub fn read(&mut self, item: Item, out: &mut Vec<u8>) {
        let (buffers, index, size) = self.find(item);
        out.extend_from_slice(&buffers[index].view()[..size]);
    }

    pub fn write(&mut self, item: Item, bytes: &mut &[u8]) -> Result<()> {
        let (buffers, index, size) = self.find(item);
        buffers[index].view_mut()[..size].copy_from_slice(take_state(bytes, size)?);
        Ok(())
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
    /// Its part of the page or slot of this index. In recent state, position `p` is row `p` modulo their number.
    pub fn part<T: bytemuck::Pod>(&self, index: usize) -> &[T] {
        bytemuck::cast_slice(&self.buffers[index].view::<u8>()[self.bytes.clone()])
    }

    pub fn part_mut<T: bytemuck::Pod>(&mut self, index: usize) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.buffers[index].view_mut::<u8>()[self.bytes.clone()])
    }

    /// Each of these segments with its part of its slot, in the order of the slots.
    pub fn slots_mut<'s>(&'s mut self, segments: &'s [Segment]) -> impl Iterator<Item = (&'s Segment, &'s mut [f32])> {
        let bytes = &self.bytes;
        self.buffers.iter_mut().enumerate().filter_map(move |(slot, buffer)| {
            let segment = segments.iter().find(|segment| segment.slot == slot)?;
            Some((segment, bytemuck::cast_slice_mut(&mut buffer.view_mut::<u8>()[bytes.clone()])))
        })
    }

    /// How its pages hold codes, if they do.
    pub fn coded(&self) -> Option<Coded> {
        Coded::of(self.state, self.cache)
    }

    /// A slot's recurrent value, and its [log] of tentative tokens.
    pub fn value_and_log(&mut self, slot: usize) -> (&mut [f32], &mut [f32]) {
        let width = self.state.shape.width();
        self.part_mut(slot).split_at_mut(width)
    }

    /// Lends one segment's share of paged or recent state to a reference.
    pub fn lend(&mut self, batch: &Batch, segment: &Segment, reference: impl FnOnce(StateRef<'_>)) {
        match HeadLayout::of(self.state) {
            Some(head) => reference(StateRef::Rows(&mut Paged { view: self, head, pages: batch.pages(segment) })),
            None => reference(StateRef::Rows(&mut Ring(self.part_mut(segment.slot)))),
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
            *value = match (self.view.coded(), self.view.state.shape.last()) {
                (Some(coded), width) => {
                    let head = &self.view.part(page)[element / width * coded.bytes()..][..coded.bytes()];
                    coded.read(head, position % PAGE_TOKENS, element % width)
                }
                _ if self.view.cache == CacheType::F16 => self.view.part::<f16>(page)[at].to_f32(),
                _ => self.view.part::<f32>(page)[at],
            };
        }
    }

    fn write(&mut self, position: usize, row: &[f32]) {
        if let Some(coded) = self.view.coded() {
            let (heads, (page, _)) = (row.chunks(self.view.state.shape.last()), self.locate(position, 0));
            for (head, page) in heads.zip(self.view.part_mut(page).chunks_mut(coded.bytes())) {
                let (key, value) = head.split_at(coded.head.key_width);
                coded.write(page, position % PAGE_TOKENS, key, value);
            }
            return;
        }
        for (element, &value) in row.iter().enumerate() {
            let (page, at) = self.locate(position, element);
            match self.view.cache {
                CacheType::F16 => self.view.part_mut(page)[at] = f16::from_f32(value).clamp(f16::MIN, f16::MAX),
                _ => self.view.part_mut(page)[at] = value,
            }
        }
    }
}
