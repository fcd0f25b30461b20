//! A file that would run wrongly, or whose sizes make no sense, is refused with its cause.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tensorweld_families::BUILT_IN;
use tensorweld_formats::testing::Gguf;
use tensorweld_formats::{Checkpoint, Format};
use tensorweld_models::{Extras, Families};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models").join(name)
}

#[track_caller]
fn assert_refused(path: &Path, cause: &str) {
    let message =
        Families::new(BUILT_IN).build(&Checkpoint::open(path).unwrap()).map(drop).expect_err(cause).to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

fn assert_file_refused(file: Gguf, cause: &str) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("broken.gguf");
    file.write(&path);
    assert_refused(&path, cause);
}

#[test]
fn gguf_settings_and_tensors_must_agree() {
    let llama = || Gguf::load(fixture("llama-f16.gguf"));
    let qwen35 = || Gguf::load(fixture("qwen35-fused.gguf"));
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
        (llama().set("llama.rope.scaling.type", "longrope"), "rope_factors_short.weight is missing"),
        (llama().set("llama.expert_count", 8), "llama.expert_count is 8"),
        (llama().reshape("blk.1.ffn_norm.weight", &[1]), "blk.1.ffn_norm.weight has shape [1]; expected [96]"),
        (llama().reshape("output.weight", &[301, 96]), "output.weight has shape [301, 96]; expected [300, 96]"),
        (llama().zeros("blk.0.attn_sinks.weight", &[4], Format::F32), "blk.0.attn_sinks.weight is not part of a llama"),
        (llama().set("llama.block_count", 1), "tensor blk.1."),
        (llama().set("llama.residual_scale", 0.5), "llama.residual_scale is 0.5"),
        (llama().zeros("rope_factors_long.weight", &[12], Format::F32), "rope_factors_long.weight is not part of"),
        (llama().zeros("output_norm.bias", &[96], Format::F32), "output_norm.bias is not part of"),
        (llama().zeros("token_embd.scale", &[1], Format::F32), "token_embd.scale is not part of"),
        (qwen35().set("qwen35.ssm.group_count", 0), "qwen35.ssm.group_count is 0"),
        (qwen35().set("qwen35.ssm.group_count", 1), "blk.1.attn_qkv_gate.weight is [512, 64]; expected 448 rows"),
        (qwen35().set("qwen35.nextn_predict_layers", 4), "leaves none"),
        (qwen35().set("qwen35.attention.recurrent_layers", vec![false]), "kinds of 1 of its 3 layers"),
    ] {
        assert_file_refused(file, cause);
    }
}

#[test]
fn a_variant_that_is_not_implemented_is_named() {
    let file = |family: &str| Gguf::load(fixture(&format!("{family}.gguf")));
    let with = |family: &str, key: &str, value: u32| file(family).set(&format!("{family}.{key}"), value);
    let mut mtp_head_alone = file("deepseek4");
    mtp_head_alone.tensors.retain(|tensor| !tensor.name.starts_with("blk.") || tensor.name.starts_with("blk.3."));
    for (file, cause) in [
        (with("gemma4", "embedding_length_per_layer_input", 256), "per_layer_token_embd.weight is missing"),
        (with("gemma4", "attention.shared_kv_layers", 1), "no earlier one of its kind"),
        (with("gemma4", "attention.sliding_window", 0), "gemma4.attention.sliding_window is 0"),
        (with("nemotron_h_moe", "moe_latent_size", 32), "latent experts"),
        (file("nemotron_h_moe").zeros("blk.1.ffn_latent_up.weight", &[64, 32], Format::F16), "blk.1.ffn_latent_up"),
        (file("nemotron_h_moe").set("nemotron_h_moe.expert_used_count", vec![2u32; 6]), "expert_used_count"),
        (with("deepseek4", "hyper_connection.count", 2), "count is 2; only 4 streams"),
        (with("glm5next", "hyper_connection.count", 8), "count is 8; only 4 streams"),
        (with("qwen4exp", "hyper_connection.count", 3), "count is 3; only 4 streams"),
        (with("deepseek4", "attention.compress_ratios", 8), "compress_ratios holds 8"),
        (file("deepseek4").set("deepseek4.attention.compress_ratios", vec![0u32]), "covers 1 of the 3 blocks"),
        (mtp_head_alone, "only an MTP head"),
        (with("glm5next", "rope.dimension_count", 16), "rope.dimension_count is 16"),
        (with("glm5next", "attention.indexer.kpool", 3), "whole blocks of 3"),
        (file("glm5next").set("glm5next.attention.indexer.kpool_select_tail", false), "kpool_select_tail is false"),
        (file("qwen4exp").set("qwen4exp.ple.layers", vec![0u32, 1]), "ple.layers is [0, 1]"),
        (file("qwen4exp").set("qwen4exp.ple.head_offsets", vec![0u32, 0, 0, 9000]), "no 109 rows from 9000"),
    ] {
        assert_file_refused(file, cause);
    }
}

#[test]
fn keys_that_only_describe_a_model_are_let_through() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("noted.gguf");
    let file = Gguf::load(fixture("glm5next.gguf")).set("glm5next.attention.indexer.index_share_mtp", true);
    file.set("glm5next.attention.max_alibi_bias", 0f32).set("glm5next.rope.freq_base", 1e4).write(&path);
    Families::new(BUILT_IN).build(&Checkpoint::open(&path).unwrap()).unwrap();
}

#[test]
fn a_file_whose_mtp_head_was_dropped_loads_whether_or_not_it_still_counts_it() {
    let folder = tempfile::tempdir().unwrap();
    for blocks in [3u32, 4] {
        let path = folder.path().join("without_mtp.gguf");
        let mut file = Gguf::load(fixture("deepseek4.gguf"));
        file.tensors.retain(|tensor| !tensor.name.starts_with("blk.3."));
        file.set("deepseek4.block_count", blocks).write(&path);
        let model = Families::new(BUILT_IN)
            .build_with(&Checkpoint::open(&path).unwrap(), Extras { mtp_head: true, ..Extras::default() })
            .unwrap();
        assert_eq!((model.layers, model.has_built_in_drafter()), (3, false));
    }
}

/// A copy of a fixture's folder, which a test may edit.
fn copy_of(name: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        fs::write(folder.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    folder
}

#[test]
fn a_scale_that_would_be_overlooked_is_named() {
    for name in ["lm_head.output_scale", "model.layers.0.linear_attn.out_proj.output_scale"] {
        let folder = copy_of("qwen35moe-scaled");
        let header = json!({name: {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).to_string();
        let shard = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat();
        fs::write(folder.path().join("more.safetensors"), shard).unwrap();
        let path = folder.path().join("model.safetensors.index.json");
        let mut index: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        index["weight_map"][name] = "more.safetensors".into();
        fs::write(path, index.to_string()).unwrap();
        assert_refused(folder.path(), name);
    }
}

#[test]
fn a_folder_is_refused_in_its_own_names() {
    for (name, key, value, cause) in [
        ("llama-biases", "num_attention_heads", json!(0), "num_attention_heads is 0"),
        ("llama-biases", "hidden_act", json!("gelu"), "hidden_act is \"gelu\""),
        ("llama-biases", "num_hidden_layers", json!(3), "model.layers.2.input_layernorm.weight is missing"),
        ("llama-biases", "rope_scaling", json!({"type": "ntk"}), "rope_scaling.type is \"ntk\""),
        ("qwen3-sharded", "tie_word_embeddings", json!(false), "lm_head.weight is missing"),
        ("qwen3-sharded", "attention_chunk_size", json!(8), "attention_chunk_size is 8"),
        ("qwen3-sharded", "model_type", json!("glm5next"), "glm5next models are read from GGUF files only"),
        ("../folders/glm_moe_dsa", "n_group", json!(2), "n_group is 2"),
        ("../folders/glm_moe_dsa", "scoring_func", json!("tanh"), "scoring_func is \"tanh\""),
        ("../folders/glm_moe_dsa", "index_topk", json!(null), "index_topk"),
        ("../folders/deepseek_v4", "hc_mult", json!(2), "hc_mult is 2"),
        ("../folders/gemma4", "num_kv_shared_layers", json!(1), "num_kv_shared_layers is 1"),
        ("../folders/qwen4_exp", "ple_layer_ids", json!([1]), "layers.0.ple.ple_embedding.layer_multipliers"),
        (
            "qwen3-sharded",
            "model_type",
            json!("qwen2_moe"),
            "the nearest known ones are qwen3_moe, qwen3_5_moe, qwen2.",
        ),
        ("qwen3-sharded", "model_type", json!("mamba"), "docs/adding-a-model.md"),
        ("../published/deepseek_v3", "topk_group", json!(3), "topk_group is 3"),
        ("../published/deepseek_v2", "topk_method", json!("noaux_tc"), "topk_method is \"noaux_tc\""),
        ("../published/gemma3_text", "attn_logit_softcapping", json!(50), "attn_logit_softcapping is 50"),
    ] {
        let folder = copy_of(name);
        let path = folder.path().join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        config[key] = value;
        fs::write(path, config.to_string()).unwrap();
        assert_refused(folder.path(), cause);
    }
}
