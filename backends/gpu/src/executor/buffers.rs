//! A model's memory on the device, and what each operand of a launch is in it.

use std::collections::HashMap;
use std::ops::Range;

use tensorweld_codegen::{Bucket, Plan, StateItem};
use tensorweld_driver::{Binding, BufferId, Driver, Result, Target};
use tensorweld_graph::{Batch, Input, NodeId, Op};

use crate::Compiled;
use crate::kernels::table;
use crate::lowering::state::Room;
use crate::lowering::{MAX_COUNTERS, Operand};

/// A buffer that can be replaced by a larger one.
#[derive(Default)]
struct Growing(Option<Binding>);

impl Growing {
    /// If the new buffer cannot be had, the old one stays.
    fn grow(&mut self, driver: &mut dyn Driver, bytes: usize, keep: bool, purpose: &str) -> Result<()> {
        let bytes = bytes.max(1).next_multiple_of(Target::ALIGNMENT);
        if self.0.as_ref().is_none_or(|old| old.bytes.end < bytes) {
            let buffer = driver.allocate(bytes, purpose)?;
            if let Some(old) = self.0.replace(Binding { buffer, bytes: 0..bytes }) {
                if keep {
                    driver.copy(&old, buffer, 0)?;
                }
                driver.free(old.buffer);
            }
        }
        Ok(())
    }

    fn whole(&self) -> Binding {
        self.0.clone().expect("it has grown once")
    }
}

/// Where the host's one write for each step puts things, in bytes. The table comes last, since its length varies.
struct StepLayout {
    tokens: Range<usize>,
    coordinates: Range<usize>,
}

impl StepLayout {
    fn new(bounds: Bucket) -> Self {
        let [tokens, coordinates] = [4, 12].map(|bytes| (bytes * bounds.tokens).next_multiple_of(Target::ALIGNMENT));
        Self { tokens: 0..tokens, coordinates: tokens..tokens + coordinates }
    }

    fn input(&self, input: Input) -> Range<usize> {
        if matches!(input, Input::Tokens) { &self.tokens } else { &self.coordinates }.clone()
    }
}

pub(super) struct Buffers {
    weights: Vec<BufferId>,
    /// In banks as large as a buffer can be.
    arena: Vec<BufferId>,
    step: Growing,
    /// Apart from the rest of a step, since text leaves them zero and need not send them.
    vectors: Growing,
    /// How many of their first floats may not be zero.
    unclear: usize,
    scratch: Growing,
    counters: Growing,
    /// What copies of state pass through, since wgpu cannot copy within one buffer.
    relay: Growing,
    state: HashMap<NodeId, Vec<Growing>>,
    /// What the last step's write held.
    staging: Vec<u32>,
}

impl Buffers {
    /// Nothing can be bound until they have grown.
    pub fn new(driver: &mut dyn Driver, compiled: &Compiled, weights: Vec<BufferId>) -> Result<Self> {
        let (total, bank) = (compiled.arena_bytes(), compiled.settings.target.buffer_bytes);
        let arena = (0..total).step_by(bank).map(|start| driver.allocate(bank.min(total - start), "activations"));
        let arena = arena.collect::<Result<_>>()?;
        let [step, mut vectors, scratch, mut counters, relay] = <[Growing; 5]>::default();
        counters.grow(driver, 4 * MAX_COUNTERS, false, "counters")?;
        vectors.grow(driver, compiled.vector_bytes(), false, "images")?;
        let unclear = compiled.vector_bytes() / 4;
        Ok(Self {
            weights,
            arena,
            step,
            vectors,
            unclear,
            scratch,
            counters,
            relay,
            state: HashMap::new(),
            staging: Vec::new(),
        })
    }

    /// Keeps the state that there is. Whether or not it succeeds, earlier bindings may be void.
    pub fn grow(&mut self, driver: &mut dyn Driver, compiled: &Compiled, room: Room) -> Result<()> {
        for (&id, declared) in &compiled.state.0 {
            let (banks, banking) = (self.state.entry(id).or_default(), declared.banking);
            let purpose = if declared.is_paged { "the key-value cache" } else { "the sequences' recurrent state" };
            banks.resize_with(banking.banks, Growing::default);
            for (nth, bank) in banks.iter_mut().enumerate() {
                let items = room.items(declared.is_paged).saturating_sub(nth * banking.per_bank).min(banking.per_bank);
                bank.grow(driver, items * banking.item_bytes, true, purpose)?;
            }
        }
        self.relay.grow(driver, compiled.state.largest_item(), false, "copies of state")?;
        let (scratch, longest) = (compiled.scratch(), room.pages.min(Room::of_context(compiled.settings).pages));
        self.scratch.grow(driver, scratch.bytes + longest * scratch.page_bytes, false, "scratch")?;

        // Sequences may share pages, so each may list as many as the longest has.
        let bounds = compiled.rungs[compiled.rungs.len() - 1].plan.bucket;
        let entries = longest * room.slots.min(bounds.tokens);
        let bytes = StepLayout::new(bounds).coordinates.end + 4 * table::words(bounds.tokens, entries);
        self.staging.reserve((bytes / 4).saturating_sub(self.staging.len()));
        self.step.grow(driver, bytes, false, "page tables")
    }

    /// Each declaration's part of a slot or a page.
    pub fn parts<'a>(&'a self, compiled: &'a Compiled, item: StateItem) -> impl Iterator<Item = Binding> + 'a {
        let (StateItem::Slot(index) | StateItem::Page(index)) = item;
        let declarations =
            compiled.state.0.iter().filter(move |(_, it)| it.is_paged == matches!(item, StateItem::Page(_)));
        declarations.map(move |(id, declared)| {
            let (per_bank, size) = (declared.banking.per_bank, declared.banking.item_bytes);
            let start = index % per_bank * size;
            Binding { bytes: start..start + size, ..self.state[id][index / per_bank].whole() }
        })
    }

    pub fn copy(&self, driver: &mut dyn Driver, compiled: &Compiled, from: StateItem, to: usize) -> Result<()> {
        let to = if let StateItem::Slot(_) = from { StateItem::Slot(to) } else { StateItem::Page(to) };
        for (from, to) in self.parts(compiled, from).zip(self.parts(compiled, to)) {
            let relay = Binding { bytes: 0..from.bytes.len(), ..self.relay.whole() };
            driver.copy(&from, relay.buffer, 0)?;
            driver.copy(&relay, to.buffer, to.bytes.start)?;
        }
        Ok(())
    }

    /// Sends a batch's inputs and its table.
    pub fn write_step(
        &mut self,
        driver: &mut dyn Driver,
        bounds: Bucket,
        batch: &Batch,
        is_watched: bool,
    ) -> Result<()> {
        self.write_vectors(driver, batch)?;
        let layout = StepLayout::new(bounds);
        self.staging.clear();
        for input in [Input::Tokens, Input::Coordinates] {
            self.staging.extend(bytemuck::cast_slice(batch.input(input)) as &[u32]);
            self.staging.resize(layout.input(input).end / 4, 0);
        }
        table::write(batch, is_watched, &mut self.staging);
        driver.write(self.step.whole().buffer, 0, bytemuck::cast_slice(&self.staging))
    }

    fn write_vectors(&mut self, driver: &mut dyn Driver, batch: &Batch) -> Result<()> {
        let (buffer, given) = (self.vectors.whole().buffer, batch.input(Input::Vectors(0)));
        let given = if batch.has_vectors() { given } else { &[] };
        if self.unclear > given.len() {
            driver.write(buffer, 4 * given.len(), &vec![0; 4 * (self.unclear - given.len())])?;
        }
        self.unclear = given.len();
        if given.is_empty() { Ok(()) } else { driver.write(buffer, 0, bytemuck::cast_slice(given)) }
    }

    /// The table, and then the operands.
    pub fn bind(&self, compiled: &Compiled, plan: &Plan, operands: &[Operand]) -> Vec<Binding> {
        let mut table = self.step.whole();
        table.bytes.start = StepLayout::new(plan.bucket).coordinates.end;
        let mut bindings = vec![table];
        for operand in operands {
            match operand {
                Operand::Value(id) => bindings.push(self.value(compiled, plan, *id)),
                Operand::Stored(place) => bindings.push(place.binding(&self.weights)),
                Operand::State(id) => bindings.extend(self.state[id].iter().map(Growing::whole)),
                Operand::Scratch => bindings.push(self.scratch.whole()),
                Operand::ScratchFrom(start) => {
                    let whole = self.scratch.whole();
                    bindings.push(Binding { bytes: *start..whole.bytes.end, ..whole });
                }
                Operand::Counters => bindings.push(self.counters.whole()),
            }
        }
        bindings
    }

    pub fn value(&self, compiled: &Compiled, plan: &Plan, id: NodeId) -> Binding {
        match (plan.place(id), &compiled.fused.graph[id].op) {
            (Some(words), _) => {
                let (start, bank) = (4 * words.start, compiled.settings.target.buffer_bytes);
                // Kernels read whole quads, so the padding is bound too.
                let bytes = start % bank..start % bank + (4 * words.len()).next_multiple_of(Target::ALIGNMENT);
                Binding { buffer: self.arena[start / bank], bytes }
            }
            (None, Op::Input(Input::Vectors(_), _)) => self.vectors.whole(),
            (None, Op::Input(input, _)) => {
                Binding { bytes: StepLayout::new(plan.bucket).input(*input), ..self.step.whole() }
            }
            (None, _) => compiled.store.constant(id).binding(&self.weights),
        }
    }
}
