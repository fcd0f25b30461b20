//! Safetensors whose codes and scales are tensors of their own.

use half::f16;
use serde_json::{Value, json};
use tensorweld_formats::{Checkpoint, Codebook, Format, Result};

use crate::folders::{open, open_config};
use crate::{assert_refused, fixture};

/// A folder of tensors that are all zeros, given by name, type and shape.
fn open_with(mut config: Value, tensors: &[(&str, &str, &[usize])]) -> Result<Checkpoint> {
    let mut header = json!({});
    let mut length = 0;
    for (name, dtype, shape) in tensors {
        let size = if dtype.ends_with("32") { 4 } else { 1 + usize::from(dtype.ends_with("16")) };
        let end = length + size * shape.iter().product::<usize>();
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [length, end]});
        length = end;
    }
    config["model_type"] = "llama".into();
    let header = header.to_string();
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; length]].concat();
    open(&[("config.json", config.to_string().as_bytes()), ("model.safetensors", &file)])
}

fn decoded(checkpoint: &Checkpoint, name: &str) -> Vec<f32> {
    let tensor = checkpoint.tensor(name).unwrap();
    let mut values = vec![0.0; tensor.elements() as usize];
    tensor.format.decode(&checkpoint.bytes(tensor), &mut values);
    values
}

#[test]
fn every_mlx_format_decodes_as_mlx_does() {
    let checkpoint = Checkpoint::open(&fixture("mlx-blocks")).unwrap();
    let matrices: Vec<_> = checkpoint.tensors().filter(|tensor| !tensor.format.is_float()).collect();
    assert_eq!(matrices.len(), 66);
    for matrix in matrices {
        let want = decoded(&checkpoint, &matrix.name.replace(".weight", ".values"));
        assert_eq!((decoded(&checkpoint, &matrix.name), &matrix.shape[..]), (want, &[2, 128][..]), "{}", matrix.name);
    }
}

#[test]
fn any_run_of_blocks_reads_as_it_does_in_the_whole() {
    for name in ["mlx-blocks", "models/qwen35moe-scaled", "models/qwen35moe-exl3"] {
        let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
        for tensor in checkpoint.tensors().filter(|tensor| !tensor.format.is_float()) {
            let blocks = checkpoint.blocks(tensor);
            let whole = checkpoint.bytes(tensor);
            let format = tensor.format;
            let second_half = blocks.slice(whole.len() / 2..whole.len());
            let band = format.band_rows() * format.row_bytes(tensor.shape[tensor.shape.len() - 1]);
            let size = if format.band_rows() > 1 { band } else { format.block_bytes() };
            for start in (0..whole.len() / 2).step_by(size) {
                assert_eq!(
                    *second_half.read(start..start + size),
                    whole[whole.len() / 2 + start..][..size],
                    "{}",
                    tensor.name
                );
            }
        }
    }
}

#[test]
fn every_format_is_saved_as_a_name_and_read_back() {
    for format in Format::all() {
        let saved = json!(format);
        assert!(saved.is_string(), "{saved}");
        assert_eq!(serde_json::from_value::<Format>(saved).unwrap(), format);
    }
    assert!(serde_json::from_value::<Format>(json!("MLX7_G64_F16")).is_err());
}

#[test]
fn unknown_methods_and_types_are_refused_by_name() {
    assert_refused(open_config(r#"{"quantization_config": {"quant_method": "hqq"}}"#), "the method `hqq`");
    assert_refused(open_config(r#"{"hybrid_tr3_tail": {"tp": 4}}"#), "TR3 weights that are cut for ranks");
    assert_refused(open_config(r#"{"text_config": {"quantization_config": {"bits": 4}}}"#), "quantization_config asks");
    let rotated = r#"{"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"a": 1}}}"#;
    assert_refused(open_config(rotated), "transform_config");
    for (name, dtype) in [("a.weight", "F8_E5M2"), ("a.qweight", "I32"), ("a.weight", "I8")] {
        assert_refused(open_with(json!({}), &[(name, dtype, &[2, 32])]), &format!("`{name}` has the type {dtype}"));
    }
}

#[test]
fn a_missing_or_misshapen_scale_is_named() {
    let mlx = ("a.weight", "U32", &[2, 16][..]);
    let scales = ("a.scales", "F16", &[2, 2][..]);
    let fp8 = ("a.weight", "F8_E4M3", &[2, 256][..]);
    let nvfp4 = ("a.weight", "U8", &[2, 32][..]);
    let groups = ("a.weight_scale", "F8_E4M3", &[2, 4][..]);
    let global = ("a.weight_scale_2", "F32", &[][..]);
    let config = json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}});
    for (tensors, cause) in [
        (&[mlx][..], "`a.scales` is missing"),
        (&[("a.weight_packed", "I32", &[2, 32])], "`a.weight_shape` is missing"),
        (&[mlx, scales], "`a.biases` is missing"),
        (&[mlx, scales, ("a.biases", "F16", &[2, 4])], "`a.biases` is [2, 4], which does not fit [2, 16]"),
        (&[mlx, scales, ("a.biases", "F32", &[2, 2])], "`a.biases` differs in type"),
        (&[fp8], "`a.weight_scale_inv` or `a.weight_scale` or `a.scale` is missing"),
        (&[fp8, ("a.weight_scale_inv", "F32", &[2, 2])], "is [2, 2]; expected [1, 2]"),
        (&[fp8, ("a.weight_scale_inv", "F32", &[0])], "or `a.scale` is missing"),
        (&[("a.weight", "F8_E4M3", &[1, 40]), ("a.weight_scale", "F32", &[1])], "runs of 40 weights"),
        (&[nvfp4, groups], "`a.weight_scale_2` or `a.weight_global_scale` is missing"),
        (&[nvfp4, groups, ("a.weight_scale_2", "F32", &[2])], "expected one number"),
        (&[nvfp4, ("a.weight_scale", "U8", &[2, 2]), global], "`a.weight_scale` has the type U8"),
    ] {
        assert_refused(open_with(config.clone(), tensors), cause);
    }
    for (settings, cause) in [
        (json!({"mode": "nf4"}), "mode `nf4`"),
        (json!({"bits": 0}), "0 bits in groups of 64"),
        (json!({"bits": 4, "a": {"bits": 8}}), "with 8 bits in groups of 64"),
    ] {
        let tensors = [mlx, scales, ("a.biases", "F16", &[2, 2])];
        assert_refused(open_with(json!({"quantization": settings}), &tensors), cause);
    }
}

#[test]
fn exl3s_codebooks_give_the_known_answers() {
    let weights = [Codebook::ThreeInst, Codebook::Mcg, Codebook::Mul1].map(|codebook| codebook.weight(0x1234));
    assert_eq!(weights, [0xC066, 0x3E0F, 0xB89E].map(|bits| f16::from_bits(bits).to_f32()));
}

#[test]
fn a_broken_trellis_or_stack_of_experts_is_named() {
    let trellis = ("a.trellis", "I16", &[8, 8, 32][..]);
    let inputs = ("a.suh", "F16", &[128][..]);
    let outputs = ("a.svh", "F16", &[128][..]);
    let expert = ("a.experts.0.up.weight", "F16", &[2, 2][..]);
    for (tensors, cause) in [
        (&[trellis, inputs][..], "`a.svh` or `a.sv` is missing"),
        (&[trellis, outputs, ("a.suh", "F16", &[64])], "`a.suh` is [64]; expected 128 scales"),
        (&[("a.trellis", "I16", &[8, 8, 40])], "2.5 bits for each weight"),
        (&[("a.trellis", "I16", &[8, 4, 32])], "multiples of 128"),
        (&[("a.trellis", "I16", &[8, 8])], "`a.trellis` has the type I16"),
        (&[trellis, ("a.mcg", "I32", &[]), ("a.mul1", "I32", &[])], "both of the codebooks"),
        (&[("a.rank0.trellis", "I16", &[8, 8, 32])], "part of a TR3 layer"),
        (&[expert, ("a.experts.2.up.weight", "F16", &[2, 2])], "`a.experts.1.up.weight` is missing"),
        (&[expert, ("a.experts.1.up.weight", "F32", &[2, 2])], "it must be [2, 2] in F16"),
        (&[("t.shard_0.weight", "F16", &[2, 2]), ("t.shard_1.weight", "F16", &[3, 2])], "it must be [2, 2] in F16"),
        (&[("a.kv_b_proj.weight", "F16", &[2, 2])], "qk_nope_head_dim"),
    ] {
        assert_refused(open_with(json!({}), tensors), cause);
    }
}
