//! `--drafter` with DFlash.

use std::fs;

use tensorweld_formats::Format;
use tensorweld_formats::testing::Gguf;

use crate::support::*;

const TARGET: &str = "bonsai2-tied.gguf";
const DRAFTER: &str = "../drafters/bonsai2-tied.gguf";

#[test]
fn a_reply_is_the_same_with_dflash_even_at_the_end_of_the_context() {
    let run =
        || tensorweld("run", fixture(TARGET)).flags("-p Hello --temperature 1.5 --seed 3 --ignore-eos --context 70");
    let plain = run().flags("--no-drafts").json();
    let drafted = run().option("--drafter", fixture(DRAFTER)).json();
    assert_eq!(drafted["tokens"], plain["tokens"]);
    assert!(drafted["drafted"].as_u64() > Some(0), "{drafted}");
}

#[test]
fn a_drafter_serves_every_family_of_its_width() {
    let scratch = Scratch::new();
    for (name, width, vocabulary) in [
        ("deepseek4", 64, 300),
        ("gemma4", 64, 300),
        ("glm-dsa", 64, 300),
        ("glm5next", 64, 300),
        ("nemotron_h_moe", 64, 300),
        ("qwen4exp", 128, 320),
        ("qwen3-q1_0", 128, 300),
    ] {
        let keys = [
            ("block_count", 1),
            ("embedding_length", width as u32),
            ("feed_forward_length", 8),
            ("attention.head_count", 2),
        ];
        let file =
            keys.into_iter().fold(Gguf::new("dflash"), |file, (key, size)| file.set(&format!("dflash.{key}"), size));
        let mut file = (file.set("dflash.attention.layer_norm_rms_epsilon", 1e-6f32))
            .set("dflash.target_layers", vec![1u32, 2])
            .set("tokenizer.ggml.mask_token_id", vocabulary - 1u32);
        for (names, shape) in [
            ("fc", &[width, 2 * width][..]),
            ("enc.output_norm output_norm blk.0.attn_norm blk.0.ffn_norm", &[width]),
            ("blk.0.attn_q blk.0.attn_k blk.0.attn_v blk.0.attn_output", &[width, width]),
            ("blk.0.attn_q_norm blk.0.attn_k_norm", &[width / 2]),
            ("blk.0.ffn_gate blk.0.ffn_up", &[8, width]),
            ("blk.0.ffn_down", &[width, 8]),
        ] {
            file = names.split(' ').fold(file, |file, name| file.zeros(&format!("{name}.weight"), shape, Format::F32));
        }
        let run = || tensorweld("run", fixture(&format!("{name}.gguf"))).flags("-p Hello --seed 3 --ignore-eos -n 12");
        let drafted = run().option("--drafter", scratch.file("drafter.gguf", file.to_bytes())).json();
        assert_eq!(drafted["tokens"], run().flags("--no-drafts").json()["tokens"], "{name}");
        assert!(drafted["drafted"].as_u64() > Some(0), "{name}: {drafted}");
    }
}

#[test]
fn a_drafter_that_does_not_fit_is_refused_with_the_cause() {
    let scratch = Scratch::new();
    let file = || Gguf::load(fixture(DRAFTER));
    let with = |target, drafter| tensorweld("run", fixture(target)).flags("-p Hello -n 1").option("--drafter", drafter);
    with(LLAMA, fixture(DRAFTER)).fails(&["cannot draft for this model", "a width of 256, not 96"]);
    for (edited, cause) in [
        (file().set("dflash.target_layers", vec![1u32, 9]), "layer 8, which the model does not offer"),
        (file().set("dflash.target_layers", vec![1u32]), "fc.weight has shape [256, 512]"),
        (file().set("tokenizer.ggml.mask_token_id", 999u32), "outside the vocabulary of 320"),
        (file().remove_tensor("selector_successor.weight"), "selector_successor.weight is missing"),
        (file().zeros("markov_w1.weight", &[4], Format::F32), "DSpark"),
        (file().zeros("blk.0.attn_sinks.weight", &[2], Format::F32), "attn_sinks.weight is not part of"),
    ] {
        with(TARGET, scratch.file("edited.gguf", edited.to_bytes())).fails(&["edited.gguf cannot draft", cause]);
    }

    let folder = fixture("../drafters/llama-q4_0");
    let config = fs::read_to_string(folder.join("config.json")).unwrap();
    scratch.file("config.json", config.replace("\"num_target_layers\": 2", "\"num_target_layers\": 36"));
    let weights = scratch.file("model.safetensors", fs::read(folder.join("model.safetensors")).unwrap());
    with(LLAMA, weights).fails(&["a depth of 36, not 2"]);
    tensorweld("run", folder).flags("--raw -p Hello").fails(&["this is a DFlash drafter"]);
}
