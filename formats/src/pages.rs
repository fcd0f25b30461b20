//! Advice to the operating system about a mapped file's pages: to map them in, and to give them back.

use std::ops::Range;

use memmap2::Mmap;

/// Maps in the pages under `range`. If the system declines, they are mapped when they are read.
#[cfg(target_os = "linux")]
pub(crate) fn populate(map: &Mmap, range: Range<usize>) {
    map.advise_range(memmap2::Advice::PopulateRead, range.start, range.len()).ok();
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn populate(_map: &Mmap, _range: Range<usize>) {}

/// Turns off reading ahead, so that a page which is touched is the only one that the disk is asked for.
#[cfg(unix)]
pub(crate) fn scatter(map: &Mmap, range: Range<usize>) {
    map.advise_range(memmap2::Advice::Random, range.start, range.len()).ok();
}

#[cfg(not(unix))]
pub(crate) fn scatter(_map: &Mmap, _range: Range<usize>) {}

/// Drops the pages under `range` from this process's resident set. Reading them again maps them back in.
#[cfg(unix)]
#[allow(unsafe_code)]
pub(crate) fn release(map: &Mmap, range: Range<usize>) {
    // SAFETY: the map is a shared, read-only view of a file, so a dropped page comes back with the same contents,
    // and no borrower of it can tell. That holds for the neighbours on the first and last page too.
    let advice = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
    // Advice that the system declines costs memory and nothing else.
    drop(advice);
}

/// Other systems trim unused file pages by themselves.
#[cfg(not(unix))]
pub(crate) fn release(_map: &Mmap, _range: Range<usize>) {}
