//! How large each declaration's pages or slots are on a GPU, and how they are spread over buffers.

use std::collections::BTreeMap;

use tensorweld_codegen::Fused;
use tensorweld_graph::{NodeId, PAGE_TOKENS, Result, State, StateKind, ensure};
use tensorweld_ops::Scan;

use crate::Settings;
use crate::kernels::attention::cache::PageShape;
use crate::kernels::banks::Banking;
use crate::kernels::conv::SPARE_ROWS;
use crate::kernels::scan::Stored;

/// A number of sequences, and of pages.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Room {
    pub slots: usize,
    pub pages: usize,
}

impl Room {
    /// One sequence as long as the context.
    pub fn of_context(settings: Settings) -> Self {
        Self { slots: 1, pages: settings.context.div_ceil(PAGE_TOKENS) }
    }

    /// The items of one declaration.
    pub fn items(self, is_paged: bool) -> usize {
        if is_paged { self.pages } else { self.slots }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Declared {
    pub is_paged: bool,
    pub banking: Banking,
}

/// Kernels are made for a number of banks, so a layout with more of them needs others.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct StateLayout(pub BTreeMap<NodeId, Declared>);

impl StateLayout {
    /// With enough banks for `room`.
    pub fn new(fused: &Fused, settings: Settings, room: Room) -> Result<Self> {
        let declare = |(id, state): (NodeId, State)| {
            let item_bytes = match state.kind {
                StateKind::Paged { .. } => {
                    let shape = page_shape(state, settings);
                    shape.ring.unwrap_or(1) * shape.bytes()
                }
                StateKind::Recent { rows } => 4 * (rows + SPARE_ROWS) * state.shape.width().next_multiple_of(4),
                StateKind::Recurrent => {
                    let shape =
                        |user| Some(fused.graph[user].op.anchor::<Scan>()?.shape(&fused.graph.input_types(user)));
                    fused.graph.users(id).find_map(shape).map_or(4 * state.shape.width(), Stored::slot_bytes)
                }
            };
            let per_bank = settings.target.buffer_bytes / item_bytes.max(1);
            ensure!(per_bank > 0, "{} is too large for this device's buffers; use --device cpu", fused.graph[id].name);
            let is_paged = state.grows();
            let banks = room.items(is_paged).div_ceil(per_bank).max(1);
            Ok((id, Declared { is_paged, banking: Banking { item_bytes, per_bank, banks } }))
        };
        fused.states().map(declare).collect::<Result<_>>().map(Self)
    }

    /// The bytes of a page, or of a slot, over all declarations.
    pub fn item_bytes(&self, is_paged: bool) -> usize {
        self.0.values().filter(|it| it.is_paged == is_paged).map(|it| it.banking.item_bytes).sum()
    }

    /// The bytes of a page in the largest declaration.
    pub fn largest_page(&self) -> usize {
        self.0.values().filter(|it| it.is_paged).map(|it| it.banking.item_bytes).fold(0, usize::max)
    }

    /// The bytes of the largest part of a page or a slot.
    pub fn largest_item(&self) -> usize {
        self.0.values().map(|it| it.banking.item_bytes).fold(0, usize::max)
    }

    pub fn holds(&self, room: Room) -> bool {
        self.0.values().all(|it| room.items(it.is_paged) <= it.banking.banks * it.banking.per_bank)
    }
}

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
