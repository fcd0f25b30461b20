//! The decoders, against blocks and values that came from elsewhere.

use serde::Deserialize;
use tensorweld_formats::{Checkpoint, Format, read_text};

use crate::fixture;

/// A group of 128 weights from the published Ternary Bonsai 2 27B files, with the values that their publisher decodes.
struct Published {
    scale: f64,
    pq2_0: &'static str,
    ptq1_0: &'static str,
    trits: [&'static str; 2],
}

/// Groups 0, 1 and 9932799 of `token_embd.weight`, and group 0 of `blk.3.attn_q.weight`.
const PUBLISHED: [Published; 4] = [
    Published {
        scale: 0.0149993896484375,
        pq2_0: "ae23485414a4019596188a042a24566690061018596a048026a0192469858a066690",
        ptq1_0: "36c1056c23817a924d878941099dddac488e4906060e4ceae779ae23",
        trits: [
            "-+-0-000-00--0++0---000++00+-+0-++-+-0--+++--0+-+000+0+0--0++0--",
            "--0--+0-0+00+++0-0-----++0+---++0+0--0+-0++000-+++-++0--+0+0--0+",
        ],
    },
    Published {
        scale: 0.0168304443359375,
        pq2_0: "4f249881a42946921428924505918096412980119864a800a046819a21589669151a",
        ptq1_0: "4cc85fe3a00d21f40d7ec9b062ebf6150facebf94d380f3488694f24",
        trits: [
            "-+0+0--+-0++0++-+0-0+-0+-00--++-+-0+00-000--0-0+---++00+0--00++-",
            "---+0-0--+0+-0+0-+++------+++0-00--+++0+0-+--+00+00+0++0000-++0-",
        ],
    },
    Published {
        scale: 0.00365447998046875,
        pq2_0: "7c1b069958918a22468a566a554a856a41aa166a92a0988a520085491462a890569a",
        ptq1_0: "fc9c0b49aac7aab948d16081a8535ef643ba78ddbbbe08bade8c7c1b",
        trits: [
            "+0--0+0+-+000-0+++-++-+-+0-0++-++000+++00000++-000-++++00--0++++",
            "+00-+++0+-0+--++-+0+++-++-00----00-+0+-0-00-+-+0-+++--0++000++0+",
        ],
    },
    Published {
        scale: 0.0182952880859375,
        pq2_0: "af249926616506a864406801810a61a26212296296866542458024611041965a60a8",
        ptq1_0: "93dd71b8bd8fec41681eeb8b716aae74747dc274ba03159c4036af24",
        trits: [
            "0+0++0+-0-+000+0+0---+++-0+0---0-++00---0--+++--0-+0+-+++-+0+-0-",
            "0++-+-+0+00++0-+00+0+--000-0---+-0+-0-+0--0-0--0+00+++00--+0-+++",
        ],
    },
];

fn from_hex(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn decode(format: Format, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![f32::NAN; bytes.len() / format.block_bytes() * format.block_weights()];
    format.decode(bytes, &mut values);
    values
}

#[test]
fn published_bonsai_blocks_decode_to_their_known_values() {
    for group in PUBLISHED {
        let level = |trit| "-0+".find(trit).unwrap() as f32 - 1.0;
        let expected: Vec<f32> = group.trits.concat().chars().map(|trit| level(trit) * group.scale as f32).collect();
        assert_eq!(decode(Format::PQ2_0, &from_hex(group.pq2_0)), expected);
        assert_eq!(decode(Format::PTQ1_0, &from_hex(group.ptq1_0)), expected);
    }
}

#[test]
fn every_format_decodes_the_oracles_blocks_exactly() {
    #[derive(Deserialize)]
    struct Sample {
        format: String,
        bytes: String,
        values: Vec<f32>,
    }
    let text = ["blocks.jsonl", "ggml-blocks.jsonl"].map(|name| read_text(&fixture(name)).unwrap()).concat();
    let samples: Vec<Sample> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for format in Format::GGUF {
        let name = format!("{format:?}").replace("Legacy", "_legacy").to_lowercase();
        let sample = samples.iter().find(|sample| sample.format == name).unwrap();
        assert_eq!(decode(format, &from_hex(&sample.bytes)), sample.values, "{format}");
    }
}

#[test]
fn code_3_means_twice_the_scale() {
    let mut block = [0b1110_0100; 18];
    block[..2].copy_from_slice(&half::f16::from_f32(0.5).to_le_bytes());
    assert_eq!(decode(Format::Q2_0, &block), [-0.5, 0.0, 0.5, 1.0].repeat(16));
}

#[test]
fn both_ternary_packings_hold_the_same_weights() {
    let packings = [("pq2_0", Format::PQ2_0), ("ptq1_0", Format::PTQ1_0)];
    let [first, second] = packings.map(|(name, format)| {
        let checkpoint = Checkpoint::open(&fixture(&format!("models/bonsai2-{name}.gguf"))).unwrap();
        let tensor = checkpoint.tensor("blk.2.ffn_down.weight").unwrap();
        assert_eq!((tensor.format, tensor.shape.as_slice()), (format, &[256, 384][..]));
        decode(format, &checkpoint.bytes(tensor))
    });
    assert!(first.iter().any(|&weight| weight != 0.0));
    assert!(first == second);
}
