//! The sampling parameters of a request, including those of vLLM and llama.cpp.

use serde_json::{Value, json};
use tensorweld_runtime::{Model, Sampling};

use crate::api_error::Result;
use crate::field::Field;

const MAX_BIAS: f32 = 100.0;

/// Returns `sampling` with the request's parameters applied over it.
pub fn read(body: &Field, mut sampling: Sampling, model: &Model) -> Result<Sampling> {
    type Parameter = fn(&mut Sampling) -> &mut f32;
    let numbers: [(&str, Parameter); 7] = [
        ("temperature", |sampling| &mut sampling.temperature),
        ("top_p", |sampling| &mut sampling.top_p),
        ("min_p", |sampling| &mut sampling.min_p),
        ("presence_penalty", |sampling| &mut sampling.presence_penalty),
        ("frequency_penalty", |sampling| &mut sampling.frequency_penalty),
        ("repetition_penalty", |sampling| &mut sampling.repeat_penalty),
        ("repeat_penalty", |sampling| &mut sampling.repeat_penalty),
    ];
    for (name, parameter) in numbers {
        if let Some(number) = body.get(name).number()? {
            *parameter(&mut sampling) = number;
            sampling.validate().map_err(|why| body.get(name).invalid(why))?;
        }
    }
    // Other servers write "no limit" as -1.
    let count =
        |name: &str, unlimited| Ok(body.get(name).integer()?.map(|count| count.try_into().unwrap_or(unlimited)));
    sampling.top_k = count("top_k", 0)?.unwrap_or(sampling.top_k);
    sampling.repeat_window = count("repeat_last_n", usize::MAX)?.unwrap_or(sampling.repeat_window);
    sampling.logit_bias.extend(biases(&body.get("logit_bias"), model.vocabulary())?);
    Ok(sampling)
}

/// Reads `logit_bias`: OpenAI's object, or llama.cpp's list of pairs, in which `false` bans a token.
fn biases(field: &Field, vocabulary: usize) -> Result<Vec<(u32, f32)>> {
    let entry = |id: Option<u64>, bias: &Value| {
        let id = id.filter(|&id| id < vocabulary as u64);
        let bias = if bias == false { Some(-MAX_BIAS) } else { bias.as_f64().map(|bias| bias as f32) };
        let expected =
            || format!("expected token ids below {vocabulary}, each with a bias from -{MAX_BIAS} to {MAX_BIAS}");
        id.map(|id| id as u32).zip(bias.filter(|bias| bias.abs() <= MAX_BIAS)).ok_or_else(|| field.invalid(expected()))
    };
    match field.value {
        Value::Array(pairs) => pairs.iter().map(|pair| entry(pair[0].as_u64(), &pair[1])).collect(),
        _ => field.object()?.into_iter().flatten().map(|(id, bias)| entry(id.parse().ok(), bias)).collect(),
    }
}

/// Refuses each option of vLLM and llama.cpp that would change a reply and that this server lacks. An option that is
/// false, empty or at the value that turns it off asks for nothing.
pub fn refuse_unsupported(body: &Field) -> Result<()> {
    let options = [
        // llama.cpp's.
        ("typical_p", json!([1])),
        ("tfs_z", json!([1])),
        ("top_n_sigma", json!([-1, 0])),
        ("dynatemp_range", json!([0])),
        ("dry_multiplier", json!([0])),
        ("xtc_probability", json!([0])),
        ("mirostat", json!([0])),
        ("adaptive_target", json!([-1])),
        ("min_keep", json!([0, 1])),
        ("samplers", json!([])),
        ("n_indent", json!([0])),
        ("n_probs", json!([0])),
        ("post_sampling_probs", json!([])),
        ("t_max_predict_ms", json!([-1, 0])),
        ("lora", json!([])),
        ("grammar_lazy", json!([])),
        ("reasoning_format", json!(["auto", "deepseek"])),
        ("reasoning_budget_message", json!([])),
        // vLLM's.
        ("min_tokens", json!([0])),
        ("use_beam_search", json!([])),
        ("allowed_token_ids", json!([])),
        ("bad_words", json!([])),
        ("logits_processors", json!([])),
        ("repetition_detection", json!([])),
        ("watermarking", json!([])),
        ("include_stop_str_in_output", json!([])),
        ("truncate_prompt_tokens", json!([])),
        ("prompt_logprobs", json!([])),
        ("logprob_token_ids", json!([])),
        ("return_token_ids", json!([])),
        ("return_tokens_as_token_ids", json!([])),
        ("prompt_embeds", json!([])),
        ("mm_processor_kwargs", json!([])),
        ("structural_tag", json!([])),
        ("guided_whitespace_pattern", json!([])),
    ];
    for (name, off) in options {
        let field = body.get(name);
        let is_same =
            |value: &Value| value == field.value || (value.is_number() && value.as_f64() == field.value.as_f64());
        if !off.as_array().is_some_and(|values| values.iter().any(is_same)) {
            field.refuse("this option is not supported; leave it out")?;
        }
    }
    for name in ["skip_special_tokens", "include_reasoning"] {
        body.get(name).refuse_unless(&[true], "this cannot be turned off")?;
    }
    Ok(())
}
