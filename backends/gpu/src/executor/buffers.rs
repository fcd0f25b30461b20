//! A model's buffers on the device, and the binding of each operand of a launch.

use std::collections::HashMap;
use std::ops::Range;

use tensorweld_codegen::{Bucket, Plan, StateItem};
use tensorweld_driver::{Binding, BufferId, Driver, Result, Target};
use tensorweld_graph::{Batch, Input, NodeId, Op};

use super::growable::{GrowableBuffer, Growth};
use crate::compiled::Compiled;
use crate::definition::MAX_COUNTERS;
use crate::kernels::banks::Banking;
use crate::kernels::batch_table;
use crate::lowering::Operand;
use crate::lowering::state::Capacity;

/// The byte ranges of the one buffer that the host writes for each forward pass. The batch table follows them, since
/// its length varies.
struct InputLayout {
    tokens: Range<usize>,
    /// The three RoPE coordinates of each token.
    coordinates: Range<usize>,
    positions: Range<usize>,
}

impl InputLayout {
    fn new(bucket: Bucket) -> Self {
        let tokens = (4 * bucket.tokens).next_multiple_of(Target::ALIGNMENT);
        let coordinates = (12 * bucket.tokens).next_multiple_of(Target::ALIGNMENT);
        let positions = tokens + coordinates;
        Self { tokens: 0..tokens, coordinates: tokens..positions, positions: positions..positions + tokens }
    }

    fn input(&self, input: Input) -> Range<usize> {
        match input {
            Input::Tokens => self.tokens.clone(),
            Input::Coordinates => self.coordinates.clone(),
            Input::Positions => self.positions.clone(),
            Input::Vectors(_) => unreachable!("vectors have a buffer of their own"),
        }
    }

    /// Where the batch table begins.
    fn end(&self) -> usize {
        self.positions.end
    }
}

/// All of a loaded model's buffers.
pub(super) struct Buffers {
    weights: Vec<BufferId>,
    /// The arena of activations, in banks that are each as large as a buffer can be.
    arena: Vec<BufferId>,
    /// The token ids, coordinates and positions, and the batch table. See [`InputLayout`].
    inputs: GrowableBuffer,
    /// The input vectors, such as image embeddings. They are apart from `inputs`, since text leaves them zero and need
    /// not send them.
    vectors: Binding,
    /// The floats at the start of `vectors` that may not be zero.
    dirty_vector_floats: usize,
    scratch: GrowableBuffer,
    counters: Binding,
    /// A bounce buffer for copies of state, since wgpu cannot copy within one buffer.
    bounce: Binding,
    /// The banks of each KV cache or recurrent state.
    state: HashMap<NodeId, Vec<GrowableBuffer>>,
    /// The host's copy of `inputs`, which is kept so that a forward pass allocates nothing.
    staging: Vec<u32>,
    /// Whether a buffer has moved since this was last cleared, which voids the recordings that bind it.
    pub has_moved: bool,
}

impl Buffers {
    /// Allocates the buffers whose size is fixed. Nothing can be bound until [`grow`](Self::grow) has allocated the
    /// others.
    pub fn new(driver: &mut dyn Driver, compiled: &Compiled, weights: Vec<BufferId>) -> Result<Self> {
        let total = compiled.arena_bytes();
        let bank = compiled.settings.target.buffer_bytes;
        let arena = (0..total).step_by(bank).map(|start| driver.allocate(bank.min(total - start), "activations"));
        let arena = arena.collect::<Result<_>>()?;
        let mut allocate = |bytes: usize, purpose| {
            let bytes = bytes.max(1).next_multiple_of(Target::ALIGNMENT);
            driver.allocate(bytes, purpose).map(|buffer| Binding { buffer, bytes: 0..bytes })
        };
        let counters = allocate(4 * MAX_COUNTERS, "counters")?;
        let vectors = allocate(compiled.vector_bytes(), "images")?;
        let bounce = allocate(compiled.state.largest_item(), "copies of state")?;
        let dirty_vector_floats = compiled.vector_bytes() / 4;
        Ok(Self {
            weights,
            arena,
            inputs: GrowableBuffer::default(),
            vectors,
            dirty_vector_floats,
            scratch: GrowableBuffer::default(),
            counters,
            bounce,
            state: HashMap::new(),
            staging: Vec::new(),
            has_moved: false,
        })
    }

    /// Grows the state and the scratch to `capacity`, keeping the state's contents. Whether or not it succeeds, buffers
    /// may [have moved](Self::has_moved).
    pub fn grow(
        &mut self,
        driver: &mut dyn Driver,
        compiled: &Compiled,
        capacity: Capacity,
        max_capacity: Capacity,
    ) -> Result<()> {
        for (&id, state) in &compiled.state.states {
            let banks = self.state.entry(id).or_default();
            let Banking { item_bytes, per_bank, banks: bank_count } = state.banking;
            let purpose = if state.is_paged { "the KV cache" } else { "the sequences' recurrent state" };
            banks.resize_with(bank_count, GrowableBuffer::default);
            for (index, bank) in banks.iter_mut().enumerate() {
                let [bytes, max_bytes] = [capacity, max_capacity].map(|capacity| {
                    capacity.items(state.is_paged).saturating_sub(index * per_bank).min(per_bank) * item_bytes
                });
                self.has_moved |= bank.grow(driver, Growth { bytes, max_bytes, keeps_contents: true, purpose })?;
            }
        }

        let longest_table =
            |capacity: Capacity| capacity.pages.min(Capacity::for_full_context(compiled.settings).pages);
        let scratch = compiled.scratch();
        let [bytes, max_bytes] =
            [capacity, max_capacity].map(|capacity| scratch.bytes + longest_table(capacity) * scratch.page_bytes);
        let growth = Growth { bytes, max_bytes, keeps_contents: false, purpose: "scratch" };
        self.has_moved |= self.scratch.grow(driver, growth)?;

        let bucket = compiled.max_bucket();
        let [bytes, max_bytes] = [capacity, max_capacity].map(|capacity| {
            // Sequences may share pages, so each may list as many as the longest has.
            let entries = longest_table(capacity) * capacity.slots.min(bucket.tokens);
            InputLayout::new(bucket).end() + 4 * batch_table::words(bucket.tokens, entries)
        });
        self.staging.reserve((bytes / 4).saturating_sub(self.staging.len()));
        let growth = Growth { bytes, max_bytes, keeps_contents: false, purpose: "page tables" };
        self.has_moved |= self.inputs.grow(driver, growth)?;
        Ok(())
    }

    /// The bytes of a slot or a page: one binding for each KV cache or recurrent state that has a part of it.
    pub fn state_bindings<'a>(&'a self, compiled: &'a Compiled, item: StateItem) -> impl Iterator<Item = Binding> + 'a {
        let (StateItem::Slot(index) | StateItem::Page(index)) = item;
        let declarations =
            compiled.state.states.iter().filter(move |(_, state)| state.is_paged == matches!(item, StateItem::Page(_)));
        declarations.map(move |(id, state)| {
            let per_bank = state.banking.per_bank;
            let size = state.banking.item_bytes;
            let start = index % per_bank * size;
            Binding { bytes: start..start + size, ..self.state[id][index / per_bank].whole() }
        })
    }

    /// Copies a page or a slot over the one with the index `to`.
    pub fn copy(&self, driver: &mut dyn Driver, compiled: &Compiled, from: StateItem, to: usize) -> Result<()> {
        let to = if let StateItem::Slot(_) = from { StateItem::Slot(to) } else { StateItem::Page(to) };
        for (from, to) in self.state_bindings(compiled, from).zip(self.state_bindings(compiled, to)) {
            let bounce = Binding { bytes: 0..from.bytes.len(), ..self.bounce };
            driver.copy(&from, bounce.buffer, 0)?;
            driver.copy(&bounce, to.buffer, to.bytes.start)?;
        }
        Ok(())
    }

    /// Sends a batch's inputs and its table to the device.
    pub fn write_batch(
        &mut self,
        driver: &mut dyn Driver,
        bucket: Bucket,
        batch: &Batch,
        is_observed: bool,
    ) -> Result<()> {
        self.write_vectors(driver, batch)?;
        let layout = InputLayout::new(bucket);
        self.staging.clear();
        for input in [Input::Tokens, Input::Coordinates, Input::Positions] {
            self.staging.extend(bytemuck::cast_slice(batch.input(input)) as &[u32]);
            self.staging.resize(layout.input(input).end / 4, 0);
        }
        batch_table::write(batch, is_observed, &mut self.staging);
        driver.write(self.inputs.whole().buffer, 0, bytemuck::cast_slice(&self.staging))
    }

    /// Sends a batch's input vectors, and zeroes whatever earlier ones lie beyond them.
    fn write_vectors(&mut self, driver: &mut dyn Driver, batch: &Batch) -> Result<()> {
        let buffer = self.vectors.buffer;
        let given = batch.input(Input::Vectors(0));
        let given = if batch.has_vectors() { given } else { &[] };
        if self.dirty_vector_floats > given.len() {
            driver.write(buffer, 4 * given.len(), &vec![0; 4 * (self.dirty_vector_floats - given.len())])?;
        }
        self.dirty_vector_floats = given.len();
        if given.is_empty() { Ok(()) } else { driver.write(buffer, 0, bytemuck::cast_slice(given)) }
    }

    /// Where the token ids of a batch of this bucket lie. Those of smaller buckets begin at the same place.
    pub fn token_ids(&self, bucket: Bucket) -> Binding {
        Binding { bytes: InputLayout::new(bucket).tokens, ..self.inputs.whole() }
    }

    pub fn scratch(&self) -> Binding {
        self.scratch.whole()
    }

    /// The bindings of a launch: the batch table, and then the operands.
    pub fn bind(&self, compiled: &Compiled, plan: &Plan, operands: &[Operand]) -> Vec<Binding> {
        let mut table = self.inputs.whole();
        table.bytes.start = InputLayout::new(plan.bucket).end();
        let mut bindings = vec![table];
        for operand in operands {
            match operand {
                Operand::Value(id) => bindings.push(self.value(compiled, plan, *id)),
                Operand::Stored(place) => bindings.push(place.binding(&self.weights)),
                Operand::State(id) => bindings.extend(self.state[id].iter().map(GrowableBuffer::whole)),
                Operand::Scratch => bindings.push(self.scratch.whole()),
                Operand::ScratchFrom(start) => {
                    let whole = self.scratch.whole();
                    bindings.push(Binding { bytes: *start..whole.bytes.end, ..whole });
                }
                Operand::Counters => bindings.push(self.counters.clone()),
            }
        }
        bindings
    }

    /// Where a node's value lies: in the arena, among the inputs, or with the constants.
    pub fn value(&self, compiled: &Compiled, plan: &Plan, id: NodeId) -> Binding {
        match (plan.place(id), &compiled.fused.graph[id].op) {
            (Some(words), _) => {
                let start = 4 * words.start;
                let bank = compiled.settings.target.buffer_bytes;
                // Kernels read whole quads, so the padding is bound too.
                let bytes = start % bank..start % bank + (4 * words.len()).next_multiple_of(Target::ALIGNMENT);
                Binding { buffer: self.arena[start / bank], bytes }
            }
            (None, Op::Input(Input::Vectors(_), _)) => self.vectors.clone(),
            (None, Op::Input(input, _)) => {
                Binding { bytes: InputLayout::new(plan.bucket).input(*input), ..self.inputs.whole() }
            }
            (None, _) => compiled.store.constant(id).binding(&self.weights),
        }
    }
}
