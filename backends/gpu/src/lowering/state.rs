//! The size on a GPU of each KV cache's pages and each recurrent state's slots, and how they are spread over buffers.

use std::collections::BTreeMap;

use tensorweld_codegen::Fused;
use tensorweld_graph::{NodeId, PAGE_TOKENS, Result, State, StateKind, ensure};
use tensorweld_ops::Scan;

use crate::kernels::attention::cache::PageShape;
use crate::kernels::banks::Banking;
use crate::kernels::conv::SPARE_ROWS;
use crate::kernels::scan::ScanLayout;
use crate::settings::Settings;

/// An amount of state: slots for sequences, and pages of KV cache.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Capacity {
    pub slots: usize,
    pub pages: usize,
}

impl Capacity {
    /// The capacity for one sequence that is as long as the context.
    pub fn for_full_context(settings: Settings) -> Self {
        Self { slots: 1, pages: settings.context.div_ceil(PAGE_TOKENS) }
    }

    /// Whether it has as many slots and as many pages as `other`.
    pub fn holds(self, other: Self) -> bool {
        self.min(other) == other
    }

    /// The fewer slots, and the fewer pages.
    pub fn min(self, other: Self) -> Self {
        Self { slots: self.slots.min(other.slots), pages: self.pages.min(other.pages) }
    }

    /// The pages of a paged state, or else the slots.
    pub fn items(self, is_paged: bool) -> usize {
        if is_paged { self.pages } else { self.slots }
    }
}

/// The buffers of one state that the model declares, such as one layer's KV cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct StateBuffers {
    /// Whether its items are pages. Otherwise they are slots.
    pub is_paged: bool,
    pub banking: Banking,
}

/// The buffers of all of a model's states. Kernels are compiled for a number of banks, so a layout with more banks
/// needs other kernels.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct StateLayout {
    pub states: BTreeMap<NodeId, StateBuffers>,
}

impl StateLayout {
    /// A layout with enough banks for one sequence that is as long as the context.
    pub fn new(fused: &Fused, settings: Settings) -> Result<Self> {
        let lay_out = |(id, state): (NodeId, State)| {
            let item_bytes = match state.kind {
                StateKind::Paged { .. } => {
                    let shape = page_shape(state, settings);
                    shape.ring.unwrap_or(1) * shape.bytes()
                }
                StateKind::Recent { rows } => 4 * (rows + SPARE_ROWS) * state.shape.width().next_multiple_of(4),
                StateKind::Recurrent => {
                    let shape =
                        |user| Some(fused.graph[user].op.anchor::<Scan>()?.shape(&fused.graph.input_types(user)));
                    fused.graph.users(id).find_map(shape).map_or(4 * state.shape.width(), ScanLayout::slot_bytes)
                }
            };
            let per_bank = settings.target.buffer_bytes / item_bytes.max(1);
            ensure!(per_bank > 0, "{} is too large for this device's buffers; use --device cpu", fused.graph[id].name);
            let is_paged = state.grows();
            let banks = Capacity::for_full_context(settings).items(is_paged).div_ceil(per_bank).max(1);
            Ok((id, StateBuffers { is_paged, banking: Banking { item_bytes, per_bank, banks } }))
        };
        Ok(Self { states: fused.states().map(lay_out).collect::<Result<_>>()? })
    }

    /// This layout with further banks for `capacity`, up to `max_banks` for each state.
    pub fn widened(&self, capacity: Capacity, max_banks: usize) -> Self {
        let mut wide = self.clone();
        for StateBuffers { is_paged, banking } in wide.states.values_mut() {
            banking.banks = capacity.items(*is_paged).div_ceil(banking.per_bank).min(max_banks).max(banking.banks);
        }
        wide
    }

    /// The bytes of a page, or of a slot, summed over all states.
    pub fn item_bytes(&self, is_paged: bool) -> usize {
        self.states.values().filter(|state| state.is_paged == is_paged).map(|state| state.banking.item_bytes).sum()
    }

    /// The bytes of a page in the state that has the largest.
    pub fn largest_page(&self) -> usize {
        self.states.values().filter(|state| state.is_paged).map(|state| state.banking.item_bytes).fold(0, usize::max)
    }

    /// The bytes of the largest page or slot of any one state.
    pub fn largest_item(&self) -> usize {
        self.states.values().map(|state| state.banking.item_bytes).fold(0, usize::max)
    }

    /// What every state can grow to within the banks that it has.
    pub fn max_capacity(&self) -> Capacity {
        let items = |is_paged: bool| {
            let states = self.states.values().filter(|state| state.is_paged == is_paged);
            states.map(|state| state.banking.banks * state.banking.per_bank).fold(usize::MAX, usize::min)
        };
        Capacity { slots: items(false), pages: items(true) }
    }
}

/// The layout of a page of a KV cache.
pub(super) fn page_shape(state: State, settings: Settings) -> PageShape {
    let width = state.shape.last();
    let key_width = if let StateKind::Paged { key_width, .. } = state.kind { key_width.min(width) } else { width };
    PageShape {
        heads: state.shape.width() / width,
        key_width,
        value_width: width - key_width,
        element: settings.cache.of(state),
        extent: state.extent(),
        ring: state.extent().ring_pages(settings.batch),
        is_for_flash: settings.target.attention.is_some(),
    }
}
