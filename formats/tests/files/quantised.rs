//! Safetensors whose codes and scales are tensors of their own.

use serde_json::{Value, json};
use tensorweld_formats::{Checkpoint, Format, Result};

use crate::folders::{open, open_config};
use crate::{assert_refused, fixture};

/// A folder of tensors that are all zeros, given by name, type and shape.
fn open_with(mut config: Value, tensors: &[(&str, &str, &[usize])]) -> Result<Checkpoint> {
    let (mut header, mut length) = (json!({}), 0);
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
    for name in ["mlx-blocks", "models/qwen35moe-scaled"] {
        let checkpoint = Checkpoint::open(&fixture(name)).unwrap();
        for tensor in checkpoint.tensors().filter(|tensor| !tensor.format.is_float()) {
            let (blocks, whole) = (checkpoint.blocks(tensor), checkpoint.bytes(tensor));
            let (size, tail) = (tensor.format.block_bytes(), blocks.slice(whole.len() / 2..whole.len()));
            for start in (0..whole.len() / 2).step_by(size) {
                assert_eq!(
                    *tail.read(start..start + size),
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
    assert_refused(open_config(r#"{"quantization_config": {"quant_method": "awq"}}"#), "the method `awq`");
    assert_refused(open_config(r#"{"quantization_config": {"quant_method": "exl3"}}"#), "the method `exl3`");
    assert_refused(open_config(r#"{"text_config": {"quantization_config": {"bits": 4}}}"#), "quantization_config asks");
    let rotated = r#"{"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"a": 1}}}"#;
    assert_refused(open_config(rotated), "transform_config");
    for (name, dtype) in [("a.weight", "F8_E5M2"), ("a.qweight", "I32"), ("a.weight_packed", "I32"), ("a.weight", "I8")]
    {
        assert_refused(open_with(json!({}), &[(name, dtype, &[2, 32])]), &format!("`{name}` has the type {dtype}"));
    }
}

#[test]
fn a_missing_or_misshapen_scale_is_named() {
    let (mlx, scales) = (("a.weight", "U32", &[2, 16][..]), ("a.scales", "F16", &[2, 2][..]));
    let (fp8, nvfp4) = (("a.weight", "F8_E4M3", &[2, 256][..]), ("a.weight", "U8", &[2, 32][..]));
    let (groups, global) = (("a.weight_scale", "F8_E4M3", &[2, 4][..]), ("a.weight_scale_2", "F32", &[][..]));
    let config = json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}});
    for (tensors, cause) in [
        (&[mlx][..], "`a.scales` is missing"),
        (&[mlx, scales], "`a.biases` is missing"),
        (&[mlx, scales, ("a.biases", "F16", &[2, 4])], "`a.biases` is [2, 4], which does not fit [2, 16]"),
        (&[mlx, scales, ("a.biases", "F32", &[2, 2])], "`a.biases` differs in type"),
        (&[fp8], "`a.weight_scale_inv` or `a.weight_scale` is missing"),
        (&[fp8, ("a.weight_scale_inv", "F32", &[2, 2])], "is [2, 2]; expected [1, 2]"),
        (&[fp8, ("a.weight_scale_inv", "F32", &[0])], "is [0]; expected [1, 2]"),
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
