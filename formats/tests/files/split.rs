//! Models that are split over several GGUF files.
use tensorweld_formats::testing::Gguf;
use tensorweld_formats::{Checkpoint, Format, has_whole_header};

use crate::{assert_refused, folder};

const NAMES: [&str; 3] = ["m-00001-of-00003.gguf", "m-00002-of-00003.gguf", "m-00003-of-00003.gguf"];

fn whole() -> Gguf {
    let tensor = |file: Gguf, nth: u8| file.tensor(&format!("t{nth}"), &[2, 8], Format::F32, &[nth; 64]);
    (0..5).fold(Gguf::new("llama").set("llama.block_count", 7), tensor)
}

/// Opens the first of three parts, after `edit` has changed them.
fn open(edit: impl FnOnce(&mut Vec<Vec<u8>>)) -> tensorweld_formats::Result<Checkpoint> {
    let mut parts: Vec<Vec<u8>> = whole().split(&[0, 3, 2]).iter().map(Gguf::to_bytes).collect();
    edit(&mut parts);
    let files: Vec<(&str, &[u8])> = NAMES.into_iter().zip(parts.iter().map(Vec::as_slice)).collect();
    Checkpoint::open(&folder(&files).path().join(NAMES[0]))
}

#[test]
fn any_part_and_the_folder_open_the_whole() {
    let parts = whole().split(&[0, 3, 2]);
    let folder = folder(&[("m-mmproj.gguf", b"")]);
    for (name, part) in NAMES.iter().zip(&parts) {
        part.write(folder.path().join(name));
    }
    for name in NAMES.into_iter().chain([""]) {
        let checkpoint = Checkpoint::open(&folder.path().join(name)).unwrap();
        assert!(checkpoint.path().ends_with(NAMES[0]));
        assert_eq!(checkpoint.metadata().require::<usize>("llama.block_count").unwrap(), 7);
        let contents: Vec<_> = checkpoint.tensors().map(|tensor| checkpoint.bytes(tensor).to_vec()).collect();
        assert_eq!(contents, [0, 1, 2, 3, 4].map(|nth| vec![nth; 64]));
    }
    parts[0].write(folder.path().join("other-00001-of-00003.gguf"));
    assert_refused(Checkpoint::open(folder.path()), "holds 2 models; name one of them: m-00001-of-00003.gguf, other-");
}

#[test]
fn a_missing_or_short_part_is_named() {
    assert_refused(open(|parts| parts.truncate(2)), "m-00003-of-00003.gguf: part 3 of 3 is missing");
    let shorten = |parts: &mut Vec<Vec<u8>>| _ = parts[1].pop();
    assert_refused(open(shorten), "m-00002-of-00003.gguf: the file is cut off");
}

#[test]
fn a_foreign_part_is_named() {
    let replace = |other: Gguf| open(|parts| parts[2] = other.to_bytes());
    assert_refused(replace(whole()), "m-00003-of-00003.gguf: this should be part 3 of 3, but it is a whole model");
    assert_refused(replace(whole().split(&[0, 3, 2]).remove(1)), "00003-of-00003.gguf: this should be part 3 of 3");
    assert_refused(replace(whole().remove_tensor("t0").split(&[0, 3, 1]).remove(2)), "of one with 4");
    assert_refused(replace(whole().split(&[1, 1, 3]).remove(2)), "00003-of-00003.gguf: an earlier part has `t2` too");
    assert_refused(replace(whole().split(&[2, 2, 1]).remove(2)), "should hold 5 tensors, but hold [0, 3, 1]");
}

#[test]
fn a_renamed_part_says_what_name_it_needs() {
    assert_refused(crate::open(&whole().split(&[0, 3, 2])[1].to_bytes()), "NAME-00002-of-00003.gguf");
}

#[test]
fn a_header_is_whole_from_its_last_byte_on() {
    let file = whole().to_bytes();
    let length = (0..file.len()).find(|&length| has_whole_header(&file[..length])).unwrap();
    assert_eq!(length.next_multiple_of(32), file.len() - 5 * 64);
    // The last field is the last tensor's offset.
    assert_eq!(file[length - 8..length], 256u64.to_le_bytes());

    let safetensors = [&2u64.to_le_bytes()[..], b"{}"].concat();
    assert!(has_whole_header(&safetensors) && !has_whole_header(&safetensors[..9]));
}
