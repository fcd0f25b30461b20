//! Cuts a run's launches into submissions.
//!
//! Windows, macOS and AMD's Linux driver reset a GPU that spends too long in one submission, which can be two seconds.

/// The launches of a run's first submission. They are few, so that the GPU starts early. Later submissions double up to
/// [`MAX_LAUNCHES`].
const FIRST_LAUNCHES: usize = 16;
const MAX_LAUNCHES: usize = 128;
/// With more rows than this, launches take so long that submissions stay at [`FIRST_LAUNCHES`].
const MAX_ROWS_FOR_GROWTH: u32 = 32;
/// The most multiply-accumulates in a submission: 200 GFLOP, which takes a slow integrated GPU about half a second.
const MAX_MACS: u64 = 100_000_000_000;

/// The number of launches in each submission, given each launch's multiply-accumulates. A launch that exceeds
/// [`MAX_MACS`] goes alone.
pub(super) fn lengths(macs: impl Iterator<Item = u64>, rows: u32) -> impl Iterator<Item = usize> {
    let longest = if rows > MAX_ROWS_FOR_GROWTH { FIRST_LAUNCHES } else { MAX_LAUNCHES };
    let mut macs = macs.peekable();
    let mut max_length = FIRST_LAUNCHES;
    std::iter::from_fn(move || {
        let mut total = macs.next()?;
        let mut length = 1;
        while let Some(next) = macs.next_if(|&next| length < max_length && total.saturating_add(next) <= MAX_MACS) {
            total += next;
            length += 1;
        }
        max_length = longest.min(2 * max_length);
        Some(length)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn submissions_are_bounded_by_launches_and_by_work() {
        let cut = |macs: &[u64], rows| Vec::from_iter(lengths(macs.iter().map(|giga| giga * 1_000_000_000), rows));
        assert_eq!(cut(&[0; 400], 1), [16, 32, 64, 128, 128, 32]);
        assert_eq!(cut(&[0; 40], 512), [16, 16, 8]);
        assert_eq!(cut(&[40, 40, 20, 1, 800, 0, 60, 60], 512), [3, 1, 1, 2, 1]);
    }
}
