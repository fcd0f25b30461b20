//! The three layouts that share type id 42.

use tensorweld_formats::testing::Gguf;
use tensorweld_formats::{Checkpoint, Format};

use crate::{assert_refused, fixture, open, refusals};

const EMBEDDING: &str = "token_embd.weight";

fn legacy() -> Gguf {
    Gguf::load(fixture("models/qwen3-q2_0-legacy.gguf"))
}

fn format_of(file: &Gguf, tensor: &str) -> Format {
    open(&file.to_bytes()).unwrap().tensor(tensor).unwrap().format
}

#[test]
fn offsets_tell_the_layouts_apart() {
    for (name, format) in [("bonsai2-q2_0", Format::Q2_0), ("qwen3-q2_0-legacy", Format::Q2_0Legacy)] {
        let checkpoint = Checkpoint::open(&fixture(&format!("models/{name}.gguf"))).unwrap();
        assert_eq!(checkpoint.tensor(EMBEDDING).unwrap().format, format);
        assert!(checkpoint.tensors().all(|tensor| tensor.format == format || tensor.format.is_float()));
    }
}

#[test]
fn the_length_of_the_file_decides_for_a_last_tensor() {
    for format in [Format::Q2_0, Format::Q2_0Legacy] {
        assert_eq!(format_of(&Gguf::new("qwen3").zeros("only", &[64, 128], format), "only"), format);
    }
}

#[test]
fn a_short_legacy_file_is_cut_off_and_not_of_unknown_layout() {
    let bytes = legacy().to_bytes();
    assert_refused(open(&bytes[..bytes.len() / 2]), "the file is cut off");
}

#[test]
fn negative_scales_with_code_3_are_legal() {
    let negated = legacy().edit_tensor(EMBEDDING, |tensor| {
        for block in tensor.data.chunks_mut(34) {
            block[1] |= 0x80;
        }
    });
    assert_eq!(format_of(&negated, EMBEDDING), Format::Q2_0Legacy);
}

/// Ternary blocks with each scale moved to the end.
fn with_scales_last() -> Gguf {
    Gguf::load(fixture("models/bonsai2-pq2_0.gguf")).edit_tensor("output.weight", |tensor| {
        tensor.type_id = 42;
        for block in tensor.data.chunks_mut(34) {
            block.rotate_left(2);
        }
    })
}

refusals! {
    neither_layout: legacy().edit_tensor(EMBEDDING, |tensor| tensor.data.extend([0; 128]))
        => "fits every tensor: `token_embd.weight` has 10336 bytes for 38400 weights";
    both_layouts_in_one_file: legacy().zeros("a", &[64, 128], Format::Q2_0).zeros("b", &[8], Format::F32)
        => "neither Q2_0 layout";
    scales_last: with_scales_last() => "scales last, as OxiBonsai writes them";
}
