//! Reading keys as Rust types, and reading text files.

use tensorweld_formats::testing::Gguf;
use tensorweld_formats::{read_json, read_text};

use crate::{assert_refused, folder, open};

#[test]
fn every_integer_width_converts() {
    // Type id, width in bytes, and the value of a lowest byte 0xFE below bytes of 0xFF.
    let cases: [(u32, usize, f64); 8] = [
        (0, 1, 254.0),
        (1, 1, -2.0),
        (2, 2, 65534.0),
        (3, 2, -2.0),
        (4, 4, 4294967294.0),
        (5, 4, -2.0),
        (10, 8, (u64::MAX - 1) as f64),
        (11, 8, -2.0),
    ];
    for (type_id, width, expected) in cases {
        let encoded = [&type_id.to_le_bytes(), &(-2i64).to_le_bytes()[..width]].concat();
        let checkpoint = open(&Gguf::new("llama").set_encoded("n", &encoded).to_bytes()).unwrap();
        assert_eq!(checkpoint.metadata().require::<f64>("n").unwrap(), expected, "type {type_id}");
    }
}

#[test]
fn a_wrong_type_or_range_names_the_key_and_the_value() {
    let double = [&12u32.to_le_bytes()[..], &1e300f64.to_le_bytes()].concat();
    let file =
        Gguf::new("llama").set("negative", -1).set("large", 1u64 << 32).set("half", 0.5).set("list", vec![3, -4]);
    let checkpoint = open(&file.set_encoded("double", &double).to_bytes()).unwrap();
    let keys = checkpoint.metadata();
    assert_refused(keys.get::<usize>("negative"), "the key `negative` should be a non-negative integer, but is -1");
    assert_refused(keys.get::<u32>("large"), "should be an integer from 0 to 4294967295, but is 4294967296");
    assert_refused(keys.get::<i64>("half"), "but is 0.5");
    assert_refused(keys.get::<f32>("double"), "should be a 32-bit float, but is 1e300");
    assert_refused(keys.get::<bool>("general.architecture"), "should be true or false, but is `llama`");
    assert_refused(keys.get::<i64>("list"), "but is a list of length 2");
    assert_refused(keys.get::<Vec<u32>>("list"), "but is a list with -4 at index 1");
    assert_refused(keys.get::<Vec<f32>>("half"), "should be a list");
    assert_refused(keys.require::<u32>("absent"), "model.gguf: the key `absent` is missing");
    assert_eq!(keys.get::<u32>("absent").unwrap(), None);
}

#[test]
fn a_byte_order_mark_is_dropped() {
    let folder = folder(&[("a.json", "\u{feff}[1, 2]".as_bytes())]);
    assert_eq!(read_json::<Vec<u32>>(&folder.path().join("a.json")).unwrap(), [1, 2]);
}

#[test]
fn bad_text_files_are_named() {
    let folder = folder(&[("latin.txt", b"caf\xe9"), ("cut.json", b"{\"a\": "), ("page.json", b"<html></html>")]);
    let path = |name| folder.path().join(name);
    assert_refused(read_text(&path("latin.txt")), "latin.txt: expected UTF-8 text, but byte 3 is not valid");
    assert_refused(read_text(&path("absent.txt")), "cannot read");
    assert_refused(read_json::<serde_json::Value>(&path("cut.json")), "cut.json: not valid JSON");
    assert_refused(read_json::<serde_json::Value>(&path("page.json")), "page.json: this is a web page");
}

#[test]
fn a_huge_text_file_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((128 << 20) + 1).unwrap();
    assert_refused(read_text(file.path()), "a text file of at most 128 MiB");
}
