//! Where each tensor's bytes are, and which of the layouts that share type id 42 they have.

use std::path::Path;

use crate::blocks::{BlockScaleGrid, Scales, SeparateScales, Storage};
use crate::error::{invalid, quoted, unsupported};
use crate::tensor::{Tensors, narrowed};
use crate::{Blocks, Bytes, Format, Result, TensorInfo};

/// A tensor as the header lists it, not yet checked against the data.
pub(super) struct Entry<'a> {
    pub name: &'a str,
    /// The axes, outermost first.
    pub shape: Vec<u64>,
    pub weights: u64,
    pub format: Format,
    /// Whether it holds 64-bit integers, which are narrowed to its format.
    pub is_i64: bool,
    /// The offset in bytes from the start of the file's tensor data.
    pub offset: u64,
}

impl Entry<'_> {
    fn inputs(&self) -> u64 {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The offset just past this tensor in `format`, if its rows are whole blocks of that format.
    fn end(&self, format: Format) -> Option<u64> {
        let weights = format.block_weights() as u64;
        let bytes = if format.is_fp8() { weights } else { format.block_bytes() as u64 };
        let bytes = if self.is_i64 { 2 * bytes } else { bytes };
        self.inputs().is_multiple_of(weights).then(|| self.offset.saturating_add(self.weights / weights * bytes))
    }
}

/// Gives each entry its bytes, having checked that they are aligned, inside the file and shared with no other.
pub(super) fn place(
    path: &Path,
    file: &Bytes,
    header_bytes: usize,
    alignment: usize,
    mut entries: Vec<Entry>,
) -> Result<Tensors> {
    let data_start = header_bytes.next_multiple_of(alignment);
    let data = file.slice(data_start.min(file.len())..file.len());
    entries.sort_by_key(|entry| entry.offset);
    let q2_0 = q2_0_layout(path, &entries, alignment as u64, data.len() as u64)?;

    let mut tensors = Tensors::default();
    let mut previous = "";
    let mut previous_end = 0;
    for entry in &entries {
        let name = quoted(entry.name);
        let start = entry.offset;
        let format = if entry.format == Format::Q2_0 { q2_0 } else { entry.format };
        let Some(end) = entry.end(format) else {
            let inputs = entry.inputs();
            let block = format.block_weights();
            invalid!(
                path,
                "the tensor {name} has rows of {inputs} weights, not a multiple of {format}'s block of {block}"
            );
        };
        if !start.is_multiple_of(alignment as u64) {
            invalid!(path, "the tensor {name} is at offset {start}, not a multiple of the alignment {alignment}");
        }
        if start < previous_end {
            invalid!(
                path,
                "the tensor {name} at offset {start} overlaps {}, which ends at {previous_end}",
                quoted(previous)
            );
        }
        if end > data.len() as u64 {
            let needed = end.saturating_add(data_start as u64);
            let found = file.len();
            invalid!(path, "the file is cut off: it has {found} bytes, but the tensor {name} ends at byte {needed}");
        }
        let shape = entry.shape.iter().map(|&axis| axis as usize).collect();
        let bytes = data.slice(start as usize..end as usize);
        let bytes = if entry.is_i64 { narrowed(&bytes) } else { bytes };
        let tensor = TensorInfo::new(entry.name.to_owned(), shape, format, bytes.clone());
        tensors.push(path, if format.is_fp8() { with_unit_scales(tensor, bytes) } else { tensor })?;
        previous = entry.name;
        previous_end = end;
    }

    let first_legacy = tensors.iter().find(|tensor| tensor.format == Format::Q2_0Legacy);
    if first_legacy.is_some_and(|tensor| has_scales_last(&tensor.blocks.to_bytes())) {
        unsupported!(
            path,
            "the Q2_0 blocks have their scales last, as OxiBonsai writes them; use the publisher's file"
        );
    }
    Ok(tensors)
}

/// A tensor of bare E4M3 floats, as FP8 blocks whose scales are all one.
fn with_unit_scales(tensor: TensorInfo, codes: Bytes) -> TensorInfo {
    let format = if tensor.inputs().is_multiple_of(128) { Format::FP8 } else { Format::FP8_32 };
    let blocks_per_row = tensor.inputs() / format.block_weights();
    let scales = Scales::Grid(BlockScaleGrid {
        bytes: 1f32.to_le_bytes().to_vec().into(),
        floats: Some(Format::F32),
        rows_per_scale: usize::MAX,
        blocks_per_scale: blocks_per_row,
        blocks_per_row,
    });
    TensorInfo { format, blocks: Blocks::new(Storage::Separate(SeparateScales { format, codes, scales })), ..tensor }
}

/// Type id 42 means blocks of 64 weights, except in first-generation Bonsai files, where they hold 128. No key says
/// which, but writers leave only padding between tensors, so the offsets do. `entries` are sorted by offset.
fn q2_0_layout(path: &Path, entries: &[Entry], alignment: u64, data_bytes: u64) -> Result<Format> {
    let reaches =
        |entry: &Entry, layout, next: u64| entry.end(layout).is_some_and(|end| end <= next && next - end < alignment);
    let mut layouts = vec![Format::Q2_0, Format::Q2_0Legacy];
    for (entry, next) in entries.iter().zip(entries.iter().skip(1)) {
        // Rows that are not whole blocks in either layout get a plainer error from the caller.
        if entry.format == Format::Q2_0 && entry.end(Format::Q2_0).is_some() {
            layouts.retain(|&layout| reaches(entry, layout, next.offset));
        }
        if layouts.is_empty() {
            let name = quoted(entry.name);
            let weights = entry.weights;
            let room = next.offset - entry.offset;
            invalid!(
                path,
                "neither Q2_0 layout (18 bytes per 64 weights, or 34 per 128) fits every tensor: \
                 {name} has {room} bytes for {weights} weights"
            );
        }
    }
    // The end of the file only breaks a tie, so that a short file is reported as cut off.
    let ends_file =
        |layout| entries.last().is_some_and(|last| last.format == Format::Q2_0 && reaches(last, layout, data_bytes));
    Ok(layouts.iter().copied().find(|&layout| ends_file(layout)).unwrap_or(layouts[0]))
}

/// Whether 34-byte blocks are really 32 bytes of ternary codes followed by the scale, a layout that only data shows.
///
/// Read as legacy blocks, those have negative scales, and code 3 in their last two bytes but in none of the other 32.
/// Code 3 alone is legal, but no real weights confine it to the last 8 of every 128, with scales that avoid it too.
fn has_scales_last(bytes: &[u8]) -> bool {
    const SAMPLED_BLOCKS: usize = 128;
    let has_code_3 = |bytes: &[u8]| bytes.iter().any(|byte| byte & (byte >> 1) & 0b0101_0101 != 0);
    let Some(blocks) = bytes.as_chunks::<34>().0.get(..SAMPLED_BLOCKS) else { return false };
    blocks.iter().all(|block| !has_code_3(&block[..32]))
        && blocks.iter().any(|block| has_code_3(&block[32..]))
        && blocks.iter().any(|block| block[1] & 0x80 != 0)
}
