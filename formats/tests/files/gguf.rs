//! The GGUF container.

use tensorweld_formats::testing::Gguf;
use tensorweld_formats::{Checkpoint, Container, Format};

use crate::{assert_refused, fixture, open, refusals};

const STRING: [u8; 4] = 8u32.to_le_bytes();
const ARRAY: [u8; 4] = 9u32.to_le_bytes();
const HUGE: [u8; 8] = (1u64 << 60).to_le_bytes();

fn model() -> Gguf {
    Gguf::new("llama").set("tokens", vec!["a", "bc"]).tensor("matrix", &[2, 32], Format::Q8_0, &[7; 68]).tensor(
        "norm",
        &[8],
        Format::F32,
        &[9; 32],
    )
}

/// The model's bytes, with some overwritten.
fn overwritten(at: usize, replacement: &[u8]) -> Vec<u8> {
    let mut bytes = model().to_bytes();
    bytes[at..at + replacement.len()].copy_from_slice(replacement);
    bytes
}

#[test]
fn a_file_from_the_gguf_package_is_read() {
    let checkpoint = Checkpoint::open(&fixture("models/llama-q4_0.gguf")).unwrap();
    assert_eq!((checkpoint.container(), checkpoint.architecture()), (Container::Gguf, "llama"));
    assert_eq!(checkpoint.metadata().require::<f32>("llama.attention.layer_norm_rms_epsilon").unwrap(), 1e-5);
    let tokens: Vec<&str> = checkpoint.metadata().require("tokenizer.ggml.tokens").unwrap();
    assert_eq!((tokens.len(), tokens[0], tokens[256], tokens[299]), (300, "!", "Ġt", "</think>"));
    let down = checkpoint.tensor("blk.1.ffn_down.weight").unwrap();
    assert_eq!((down.shape.as_slice(), down.format), (&[96, 160][..], Format::Q4_0));
    assert_eq!((down.elements(), down.byte_len()), (96 * 160, 96 * 5 * 18));
    assert!(checkpoint.hadamard().is_none());
}

#[test]
fn bytes_outlive_the_checkpoint_and_survive_release() {
    let checkpoint = open(&model().to_bytes()).unwrap();
    let [matrix, norm] = ["matrix", "norm"].map(|name| checkpoint.bytes(checkpoint.tensor(name).unwrap()));
    drop(checkpoint);
    matrix.release();
    assert_eq!((&*matrix, &*norm.slice(4..12).slice(2..8)), (&[7; 68][..], &[9; 6][..]));
}

#[test]
#[cfg(target_os = "linux")]
fn release_takes_pages_out_of_the_resident_set() {
    let checkpoint = open(&model().tensor("large", &[1 << 20], Format::F32, &vec![1; 4 << 20]).to_bytes()).unwrap();
    let bytes = checkpoint.bytes(checkpoint.tensor("large").unwrap());
    let resident_kib = || -> usize {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, ours) = maps.split_once(checkpoint.path().to_str().unwrap()).unwrap();
        ours.split_whitespace().skip_while(|&word| word != "Rss:").nth(1).unwrap().parse().unwrap()
    };
    assert!(bytes.iter().step_by(4096).all(|&byte| byte == 1));
    assert!(resident_kib() >= 4096);
    bytes.release();
    assert!(resident_kib() < 256);
}

#[test]
fn a_file_cut_off_anywhere_says_so() {
    let bytes = model().to_bytes();
    for length in 1..bytes.len() {
        assert_refused(open(&bytes[..length]), "model.gguf: the file is cut off");
    }
}

#[test]
fn failed_downloads_are_recognised() {
    assert_refused(open(b""), "the file is empty");
    assert_refused(open(b"\n<!DOCTYPE html>\n<html><body>Not found</body></html>"), "a web page (HTML)");
    assert_refused(open(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 7\n"), "a Git LFS pointer");
    assert_refused(open(b"PK\x03\x04 and so on"), "should begin with `GGUF`, but begins with `PK\\x03\\x04`");
}

#[test]
fn only_little_endian_versions_2_and_3_are_read() {
    assert_eq!(open(&overwritten(4, &2u32.to_le_bytes())).unwrap().tensors().count(), 2);
    assert_refused(open(&overwritten(4, &1u32.to_le_bytes())), "GGUF version 1 is not supported");
    assert_refused(open(&overwritten(4, &4u32.to_le_bytes())), "GGUF version 4 is not supported");
    assert_refused(open(&overwritten(4, &3u32.to_be_bytes())), "big-endian");
}

#[test]
fn absurd_counts_in_the_header_are_refused() {
    assert_refused(open(&overwritten(8, &HUGE)), "the header claims 1152921504606846976 tensors");
    assert_refused(open(&overwritten(16, &HUGE)), "the header claims 1152921504606846976 keys");
    assert_refused(open(&overwritten(24, &HUGE)), "the name of a key claims 1152921504606846976 bytes");
}

fn with_repeated_key() -> Gguf {
    let mut file = model();
    file.keys.push(file.keys[1].clone());
    file
}

fn moved(name: &str, offset: u64) -> Gguf {
    model().edit_tensor(name, |tensor| tensor.offset = Some(offset))
}

fn shaped(shape: &[u64]) -> Gguf {
    model().edit_tensor("norm", |tensor| tensor.shape = shape.to_vec())
}

refusals! {
    missing_architecture: model().remove("general.architecture") => "the key `general.architecture` is missing";
    repeated_key: with_repeated_key() => "the key `tokens` appears twice";
    absurd_string: model().set_encoded("k", &[&STRING[..], &HUGE].concat())
        => "the key `k` claims 1152921504606846976 bytes";
    absurd_list: model().set_encoded("k", &[&ARRAY[..], &STRING, &HUGE].concat())
        => "the key `k` claims 1152921504606846976 items";
    nested_list: model().set_encoded("k", &[&ARRAY[..], &ARRAY, &1u64.to_le_bytes()].concat())
        => "the key `k` holds nested arrays";
    unknown_value_type: model().set_encoded("k", &13u32.to_le_bytes()) => "the key `k` has the unknown value type 13";
    text_that_is_not_utf8: model().set_encoded("k", &[&STRING[..], &1u64.to_le_bytes(), b"\xff"].concat())
        => "the key `k` has text that is not UTF-8";
    part_without_a_number: model().set("split.count", 3) => "`split.no` is missing";

    zero_alignment: model().set("general.alignment", 0) => "`general.alignment` should be a power of two";
    odd_alignment: model().set("general.alignment", 48) => "should be a power of two up to 16777216, but is 48";
    misaligned_tensor: moved("norm", 70) => "`norm` is at offset 70, not a multiple of the alignment 32";
    overlapping_tensors: moved("norm", 64) => "`norm` at offset 64 overlaps `matrix`, which ends at 68";
    tensor_outside_the_file: moved("norm", 1 << 20) => "but the tensor `norm` ends at byte";
    offset_that_overflows: moved("norm", u64::MAX - 31) => "but the tensor `norm` ends at byte";

    repeated_tensor: model().zeros("norm", &[8], Format::F32) => "the tensor `norm` appears twice";
    too_many_axes: shaped(&[1, 1, 1, 1, 8]) => "`norm` has 5 axes; the limit is 4";
    empty_axis: shaped(&[0, 8]) => "`norm` has the impossible shape [0, 8]";
    shape_that_overflows: shaped(&[1 << 32, 1 << 32]) => "`norm` has the impossible shape [4294967296, 4294967296]";
    partial_blocks: model().reshape("matrix", &[4, 16])
        => "`matrix` has rows of 16 weights, not a multiple of Q8_0's block of 32";
    unknown_tensor_type: model().retype("matrix", 999) => "`matrix` has the unknown type id 999";
    unsupported_tensor_type: model().retype("matrix", 15)
        => "type Q8_K; the supported types are F32, F16, BF16, Q8_0, Q4_0, PQ2_0, PTQ1_0, Q2_0, Q1_0, Q4_1, Q5_0";
    name_with_control_characters: model().zeros("a\nb", &[8], Format::F32).retype("a\nb", 999) => "the tensor `a\\nb`";
}
