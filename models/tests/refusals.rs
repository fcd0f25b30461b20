//! A file that would run wrongly, or whose sizes make no sense, is refused with its cause.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tensorweld_formats::testing::Gguf;
use tensorweld_formats::{Checkpoint, Format};
use tensorweld_models::Families;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models").join(name)
}

#[track_caller]
fn assert_refused(path: &Path, cause: &str) {
    let message = Families::default().build(&Checkpoint::open(path).unwrap()).unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

#[test]
fn gguf_settings_and_tensors_must_agree() {
    let (llama, qwen35) = (|| Gguf::load(fixture("llama-f16.gguf")), || Gguf::load(fixture("qwen35-fused.gguf")));
    let folder = tempfile::tempdir().unwrap();
    for (file, cause) in [
        (llama().set("llama.attention.head_count_kv", 0), "llama.attention.head_count_kv is 0"),
        (llama().set("llama.attention.head_count_kv", 3), "4 attention heads cannot share 3"),
        (llama().set("llama.block_count", 4_000_000_000u32), "llama.block_count is 4000000000"),
        (llama().set("llama.block_count", 3), "tensor blk.2.attn_norm.weight is missing"),
        (llama().set("llama.embedding_length", 1 << 30), "llama.embedding_length is 1073741824"),
        (llama().set("llama.context_length", 0), "llama.context_length is 0"),
        (
            llama().set("llama.feed_forward_length", 128),
            "blk.0.ffn_gate.weight has shape [160, 96]; expected [128, 96]",
        ),
        (llama().remove("llama.attention.layer_norm_rms_epsilon"), "layer_norm_rms_epsilon"),
        (llama().set("llama.rope.freq_base", f32::NAN), "llama.rope.freq_base is NaN"),
        (llama().set("llama.rope.dimension_count", 26), "RoPE cannot turn 26 values in heads of 24"),
        (llama().set("llama.rope.scaling.type", "longrope"), "\"longrope\""),
        (llama().set("llama.expert_count", 8), "llama.expert_count is 8"),
        (llama().reshape("blk.1.ffn_norm.weight", &[1]), "blk.1.ffn_norm.weight has shape [1]; expected [96]"),
        (llama().reshape("output.weight", &[301, 96]), "output.weight has shape [301, 96]; expected [300, 96]"),
        (llama().zeros("blk.0.attn_sinks.weight", &[4], Format::F32), "blk.0.attn_sinks.weight is not part of a llama"),
        (qwen35().set("qwen35.ssm.group_count", 0), "qwen35.ssm.group_count is 0"),
        (qwen35().set("qwen35.ssm.group_count", 1), "blk.1.attn_qkv_gate.weight is [512, 64]; expected 448 rows"),
        (qwen35().set("qwen35.nextn_predict_layers", 4), "leaves none"),
        (qwen35().set("qwen35.attention.recurrent_layers", vec![false]), "kinds of 1 of its 3 layers"),
    ] {
        let path = folder.path().join("broken.gguf");
        file.write(&path);
        assert_refused(&path, cause);
    }
}

#[test]
fn a_folder_is_refused_in_its_own_names() {
    for (name, key, value, cause) in [
        ("llama-biases", "num_attention_heads", json!(0), "num_attention_heads is 0"),
        ("llama-biases", "hidden_act", json!("gelu"), "hidden_act is \"gelu\""),
        ("llama-biases", "num_hidden_layers", json!(3), "model.layers.2.input_layernorm.weight is missing"),
        ("llama-biases", "rope_scaling", json!({"type": "dynamic", "factor": 2}), "rope_scaling.type is \"dynamic\""),
        ("qwen3-sharded", "tie_word_embeddings", json!(false), "lm_head.weight is missing"),
        ("qwen3-sharded", "use_sliding_window", json!(true), "use_sliding_window is true"),
        ("qwen3-sharded", "model_type", json!("mamba"), "unknown architecture \"mamba\""),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            fs::write(folder.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        let path = folder.path().join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        config[key] = value;
        fs::write(path, config.to_string()).unwrap();
        assert_refused(folder.path(), cause);
    }
}
