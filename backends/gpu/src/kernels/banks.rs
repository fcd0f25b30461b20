//! Reads and writes a KV cache or a recurrent state that is spread over several buffers, its *banks*, because a device
//! limits the size of one buffer.

use cubecl::prelude::*;
use tensorweld_driver::Access;

use crate::definition::Definition;
use crate::intrinsics::displace_next_index;

/// How the *items* of a state, which are pages or slots, are spread over banks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Banking {
    pub item_bytes: usize,
    /// The items in every bank but the last.
    pub per_bank: usize,
    /// The number of banks.
    pub banks: usize,
}

/// A kernel's view of the banks of one state, as elements of `T`.
#[derive(CubeType)]
pub(crate) struct Banks<T: CubePrimitive> {
    buffers: Sequence<Array<T>>,
    #[cube(comptime)]
    per_bank: usize,
    /// The elements of one item.
    #[cube(comptime)]
    item_length: usize,
}

impl<T: CubePrimitive> Banks<T> {
    /// Declares a buffer for each bank.
    pub fn declare(definition: &mut Definition, banking: Banking, access: Access) -> BanksExpand<T> {
        let buffers = definition.sequence(0..banking.banks, |definition, _| definition.buffer::<T>(access));
        let item_length = banking.item_bytes / T::as_type(definition.scope()).size();
        BanksExpand { buffers, per_bank: banking.per_bank, item_length }
    }
}

impl<T: CubePrimitive> BanksExpand<T> {
    /// A C++ expression for the address of an item, given a C++ expression for its index.
    pub fn address(&self, item: &str, item_bytes: usize) -> String {
        let in_bank = |(bank, buffer): (usize, NativeExpand<Array<T>>)| {
            let first = bank * self.per_bank;
            let start = format!(
                "(const unsigned char*){} + ({item} - {first}) * {item_bytes}ull",
                Definition::name_of(&buffer)
            );
            if bank + 1 < self.buffers.len() {
                format!("{item} < {} ? {start} : ", first + self.per_bank)
            } else {
                start
            }
        };
        self.buffers.iter_cloned().enumerate().map(in_bank).collect()
    }
}

#[cube]
impl<T: CubePrimitive> Banks<T> {
    /// Reads the element at `offset` in an item.
    pub fn read(&self, item: usize, offset: usize) -> T {
        self.read_displaced(item, offset, 0usize)
    }

    /// Reads the element at `offset + displacement` in an item. The addition costs no instruction, but only CUDA takes
    /// a displacement other than zero.
    pub fn read_displaced(&self, item: usize, offset: usize, #[comptime] displacement: usize) -> T {
        if comptime![self.buffers.len() == 1] {
            self.element(0usize, item * self.item_length + offset, displacement)
        } else {
            let bank = item / self.per_bank;
            let index = item % self.per_bank * self.item_length + offset;
            let mut value = self.element(0usize, index, displacement);
            #[unroll]
            for other in 1..self.buffers.len() {
                if bank == other {
                    value = self.element(other, index, displacement);
                }
            }
            value
        }
    }

    fn element(&self, #[comptime] bank: usize, index: usize, #[comptime] displacement: usize) -> T {
        if comptime![displacement > 0] {
            displace_next_index(displacement);
        }
        self.buffers[bank][index]
    }

    /// Writes the element at `offset` in an item.
    pub fn write(&mut self, item: usize, offset: usize, value: T) {
        if comptime![self.buffers.len() == 1] {
            self.buffers.index_mut(0usize)[item * self.item_length + offset] = value;
        } else {
            #[unroll]
            for bank in 0..self.buffers.len() {
                if item / self.per_bank == bank {
                    self.buffers.index_mut(bank)[item % self.per_bank * self.item_length + offset] = value;
                }
            }
        }
    }
}
