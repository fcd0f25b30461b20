//! Memory helpers for kernels: a buffer that parallel tasks write disjoint parts of, and the carving of scratch memory.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

/// A mutably borrowed matrix that threads share.
pub(crate) struct Grid<'a, T = f32> {
    start: *mut T,
    length: usize,
    width: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a grid gives out its items only through unsafe methods, whose callers keep writes disjoint.
unsafe impl<T: Send> Sync for Grid<'_, T> {}

impl<'a, T> Grid<'a, T> {
    /// Sees `items` as rows of `width`.
    pub fn new(items: &'a mut [T], width: usize) -> Self {
        Self { start: items.as_mut_ptr(), length: items.len(), width, borrow: PhantomData }
    }

    /// Borrows part of a row for writing. Bounds are checked.
    ///
    /// # Safety
    /// While the result lives, no other slice of this grid may overlap it.
    #[allow(clippy::mut_from_ref)]
    #[inline]
    pub unsafe fn cells(&self, row: usize, columns: Range<usize>) -> &mut [T] {
        // SAFETY: the cells lie within the borrow, and the caller has them to itself.
        unsafe { &mut *self.locate(row, columns) }
    }

    /// Borrows part of a row for reading. Bounds are checked.
    ///
    /// # Safety
    /// While the result lives, no result of [`Grid::cells`] may overlap it.
    pub unsafe fn shared_cells(&self, row: usize, columns: Range<usize>) -> &[T]
    where
        T: Sync,
    {
        // SAFETY: the cells lie within the borrow, and nothing writes to them.
        unsafe { &*self.locate(row, columns) }
    }

    #[inline]
    fn locate(&self, row: usize, columns: Range<usize>) -> *mut [T] {
        assert!(columns.start <= columns.end && columns.end <= self.width && (row + 1) * self.width <= self.length);
        std::ptr::slice_from_raw_parts_mut(self.start.wrapping_add(row * self.width + columns.start), columns.len())
    }
}

/// Takes `count` items off the front of scratch memory, keeping the rest aligned to a cache line.
pub(crate) fn carve<'a, T: bytemuck::Pod>(scratch: &mut &'a mut [f32], count: usize) -> &'a mut [T] {
    let words = count * size_of::<T>() / 4;
    let (front, rest) = std::mem::take(scratch).split_at_mut(words.next_multiple_of(16));
    *scratch = rest;
    bytemuck::cast_slice_mut(&mut front[..words])
}
