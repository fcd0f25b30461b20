//! The `prism.hadamard.*` contract: what valid files mean, and a refusal for each rule.

use tensorweld_formats::testing::Gguf;
use tensorweld_formats::{Checkpoint, Format, Regroup, Rotation, Value};

use crate::{assert_refused, fixture, open, refusals};

const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";
const SSM_OUT: &str = "blk.0.ssm_out.weight";

/// A valid model with input widths of 8 and 24, rotated in blocks of 4.
pub fn model() -> Gguf {
    Gguf::new("qwen35")
        .set("qwen35.ssm.group_count", 2)
        .set("qwen35.ssm.time_step_rank", 6)
        .set("prism.hadamard.version", 1)
        .set("prism.hadamard.block_size", 4)
        .set("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard")
        .set("prism.hadamard.axis", "input-last-dimension")
        .set("prism.hadamard.sign_mode", "explicit")
        .set("prism.hadamard.sign_widths", vec![24, 8])
        .set("prism.hadamard.sign_values", [[1, -1, -1].repeat(8), [-1, 1].repeat(4)].concat())
        .set("prism.hadamard.weight_names", vec![HEAD, SSM_OUT])
        .set("prism.hadamard.inverse_weight_names", vec![EMBEDDING])
        .set("prism.hadamard.gdn_v_grouped", true)
        .zeros(EMBEDDING, &[3, 8], Format::F16)
        .zeros(HEAD, &[3, 8], Format::F16)
        .zeros(SSM_OUT, &[8, 24], Format::F16)
        .zeros("blk.0.ssm_alpha.weight", &[6, 8], Format::F16)
}

/// The valid model, with one `prism.hadamard.*` key set to another value.
fn with(key: &str, value: impl Into<Value>) -> Gguf {
    model().set(&format!("prism.hadamard.{key}"), value)
}

fn headless() -> Gguf {
    with("weight_names", vec![SSM_OUT]).remove_tensor(HEAD)
}

fn tied() -> Gguf {
    headless().set("prism.hadamard.version", 2).set("prism.hadamard.tied_output", true)
}

#[test]
fn sign_vectors_follow_the_order_of_their_widths() {
    let checkpoint = open(&model().to_bytes()).unwrap();
    let hadamard = checkpoint.hadamard().unwrap();
    assert_eq!(hadamard.signs(24).unwrap(), [1.0, -1.0, -1.0].repeat(8));
    assert_eq!(hadamard.signs(8).unwrap(), [-1.0, 1.0].repeat(4));
    assert_eq!(hadamard.signs(4), None);
}

#[test]
fn the_lists_decide_what_is_rotated_and_only_ssm_out_is_regrouped() {
    let checkpoint = Checkpoint::open(&fixture("models/bonsai2-ptq1_0.gguf")).unwrap();
    let hadamard = checkpoint.hadamard().unwrap();
    assert_eq!((hadamard.version(), hadamard.block(), hadamard.rotated_tensors()), (1, 128, 21));
    let plain = Rotation { block: 128, signed: true, regroup: None };
    for name in [EMBEDDING, HEAD, "blk.0.attn_qkv.weight", "blk.1.attn_output.weight"] {
        assert_eq!(hadamard.rotation(name), Some(plain), "{name}");
    }
    let regroup = Some(Regroup { key_heads: 2, value_heads: 6 });
    assert_eq!(hadamard.rotation(SSM_OUT), Some(Rotation { regroup, ..plain }));
    assert_eq!(hadamard.rotation("blk.0.ssm_alpha.weight"), None);
}

#[test]
fn identity_mode_has_no_signs_and_regrouping_is_off_by_default() {
    let checkpoint = Checkpoint::open(&fixture("models/bonsai2-identity.gguf")).unwrap();
    let hadamard = checkpoint.hadamard().unwrap();
    assert_eq!(hadamard.rotation(SSM_OUT), Some(Rotation { block: 64, signed: false, regroup: None }));
    assert_eq!(hadamard.signs(128), None);
}

#[test]
fn version_2_ties_the_head_to_a_rotated_embedding() {
    let checkpoint = open(&tied().to_bytes()).unwrap();
    let hadamard = checkpoint.hadamard().unwrap();
    assert_eq!(hadamard.version(), 2);
    assert_eq!(hadamard.rotation(EMBEDDING), Some(Rotation { block: 4, signed: true, regroup: None }));
}

#[test]
fn an_unrotated_embedding_may_be_the_head_in_version_1() {
    let checkpoint = open(&headless().remove("prism.hadamard.inverse_weight_names").to_bytes()).unwrap();
    assert_eq!(checkpoint.hadamard().unwrap().rotation(EMBEDDING), None);
}

#[test]
fn each_required_key_is_required() {
    for key in ["block_size", "transform", "axis", "sign_mode", "sign_widths", "sign_values", "weight_names"] {
        let key = format!("prism.hadamard.{key}");
        assert_refused(open(&model().remove(&key).to_bytes()), &format!("the key `{key}` is missing"));
    }
}

refusals! {
    keys_without_a_version: model().remove("prism.hadamard.version") => "but `prism.hadamard.version` is missing";
    version_0: with("version", 0) => "`prism.hadamard.version` should be 1 or 2, but is 0";
    version_3: with("version", 3) => "`prism.hadamard.version` should be 1 or 2, but is 3";
    unknown_key: with("seed", 7) => "the key `prism.hadamard.seed` is unknown";
    other_architecture: model().set("general.architecture", "gemma4") => "not defined for the architecture `gemma4`";
    other_transform: with("transform", "fourier") => "`normalized-sylvester-walsh-hadamard`, but is `fourier`";
    other_axis: with("axis", "output") => "`prism.hadamard.axis` should be `input-last-dimension`, but is `output`";
    other_sign_mode: with("sign_mode", "random") => "should be `explicit` or `identity`, but is `random`";
    flag_of_another_type: with("gdn_v_grouped", "yes") => "should be true or false, but is `yes`";
    zero_block: with("block_size", 0) => "`prism.hadamard.block_size` should be a power of two, but is 0";
    odd_block: with("block_size", 12) => "`prism.hadamard.block_size` should be a power of two, but is 12";

    no_widths: with("sign_widths", Vec::<i32>::new()) => "one or more widths in explicit mode, but is empty";
    zero_width: with("sign_widths", vec![24, 8, 0]) => "positive multiples of the block size 4, but is a list with 0";
    negative_width: with("sign_widths", vec![40, -8]) => "but is a list with -8 at index 1";
    width_of_partial_blocks: with("sign_widths", vec![26, 6]) => "of the block size 4, but is a list with 26";
    repeated_width: with("sign_widths", vec![16, 8, 8]) => "distinct widths, but is a list with 8 twice";
    too_few_signs: with("sign_values", vec![1; 31]) => "the sum of the widths, 32, but is of length 31";
    too_many_signs: with("sign_values", vec![1; 33]) => "the sum of the widths, 32, but is of length 33";
    sign_that_is_not_a_unit: with("sign_values", [1, 0].repeat(16)) => "only 1 and -1, but is a list with 0";

    no_names: with("weight_names", Vec::<&str>::new()) => "one or more tensor names, but is empty";
    repeated_name: with("weight_names", vec![HEAD, SSM_OUT, HEAD]) => "weight_names lists `output.weight` twice";
    name_of_another_kind: with("weight_names", vec!["blk.0.ssm_alpha.weight"])
        => "lists `blk.0.ssm_alpha.weight`, a kind of tensor that cannot be rotated";
    name_without_a_layer_number: with("weight_names", vec!["blk.x.ffn_up.weight"]) => "cannot be rotated";
    name_not_in_the_file: model().remove_tensor(SSM_OUT) => "`blk.0.ssm_out.weight`, but the file has no such tensor";
    embedding_in_the_forward_list: with("weight_names", vec![EMBEDDING])
        => "`token_embd.weight`, which belongs in prism.hadamard.inverse_weight_names";
    head_in_the_inverse_list: with("inverse_weight_names", vec![HEAD]) => "may list only `token_embd.weight`";
    repeated_inverse_name: with("inverse_weight_names", vec![EMBEDDING; 2]) => "lists `token_embd.weight` twice";
    inverse_name_not_in_the_file: model().remove_tensor(EMBEDDING) => "`token_embd.weight`, but the file has no such";
    tensor_of_partial_blocks: model().reshape(HEAD, &[3, 6])
        => "`output.weight` has 6 inputs, not a multiple of prism.hadamard.block_size (4)";
    tensor_without_signs: model().reshape(HEAD, &[3, 12]) => "12 inputs, but prism.hadamard.sign_widths has no such";
    embedding_without_signs: model().reshape(EMBEDDING, &[3, 12]) => "`token_embd.weight` has 12 inputs, but";

    tied_in_version_1: tied().set("prism.hadamard.version", 1) => "should be false in version 1, but is true";
    untied_in_version_2: with("version", 2) => "`prism.hadamard.tied_output` should be true in version 2";
    tied_with_a_head: tied().zeros(HEAD, &[3, 8], Format::F16) => "the file has its own `output.weight`";
    tied_to_an_unrotated_embedding: tied().remove("prism.hadamard.inverse_weight_names")
        => "inverse_weight_names does not list `token_embd.weight`";
    rotated_embedding_without_a_head: headless() => "`output.weight` is missing, which needs version 2";

    uneven_head_groups: model().set("qwen35.ssm.group_count", 4) => "divide value heads, but there are 4 and 6";
    no_key_heads: model().set("qwen35.ssm.group_count", 0) => "divide value heads, but there are 0 and 6";
    no_value_heads: model().set("qwen35.ssm.time_step_rank", 0) => "divide value heads, but there are 2 and 0";
    uneven_value_heads: model().set("qwen35.ssm.time_step_rank", 10) => "the 10 value heads to divide the 24 inputs";
}
