//! `capture`'s wildcards, and its comparison of two runs.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

fn capture(model: impl AsRef<std::ffi::OsStr>, flags: &str) -> Invocation {
    tensorweld("capture", model).flags(flags)
}

fn column(report: &Value, key: &str) -> Value {
    report["values"].as_array().unwrap().iter().map(|value| value[key].clone()).collect()
}

#[test]
fn wildcards_take_computed_values_in_the_models_order() {
    let scratch = Scratch::new();
    let run = |flags| capture(fixture(LLAMA), "-p Hello").flags(flags).option("--out", scratch.path("out"));
    let names = |flags| {
        let stem = |path| Path::new(path).file_stem().unwrap().to_str().unwrap().to_owned();
        Vec::from_iter(run(flags).succeeds().stdout.lines().map(stem)).join(" ")
    };
    assert_eq!(names(""), "blk.0.out blk.1.out logits");
    assert_eq!(names("--value blk.1.out,*.out,log?ts"), "blk.1.out blk.0.out logits");
    assert_eq!(names("--value blk.1.attn_?.lin*r"), "blk.1.attn_q.linear blk.1.attn_k.linear blk.1.attn_v.linear");
    assert_eq!(names("--value blk.0.ffn_up.*,blk.0.kv.a*"), "blk.0.ffn_up.linear blk.0.ffn_up.mul blk.0.kv.attend");
    assert_eq!(names("--value blk.0.*_norm.weight"), "blk.0.attn_norm.weight blk.0.ffn_norm.weight");
    run("--value blk.*.ou").fails(&["blk.*.ou matches no value"]);
    capture(fixture(LLAMA), "").option("--out", scratch.path("out")).fails(&["no prompt"]);
}

#[test]
fn a_comparison_names_the_first_value_that_a_change_reaches() {
    let scratch = Scratch::new();
    let [before, after] = ["before", "after"].map(|name| scratch.path(name));
    capture(fixture(LLAMA), "-p Hello --value tokens,*.out,logits").option("--out", &before).succeeds();
    let against = |model: &Path, flags| capture(model, flags).option("--against", &before);
    let same = against(&fixture(LLAMA), "--threads 1 --tolerance 0").json();
    assert_eq!(column(&same, "name"), json!(["tokens", "blk.0.out", "blk.1.out", "logits"]));
    assert_eq!(column(&same, "error"), json!([0.0, 0.0, 0.0, 0.0]));

    let edited = scratch.llama(|file| file.edit_tensor("blk.1.ffn_down.weight", |tensor| tensor.data[..320].fill(0)));
    let report = against(&edited, "").option("--out", &after).json();
    assert_eq!((&report["ok"], &report["departure"]["name"]), (&json!(false), &json!("blk.1.out")));
    assert_eq!(against(&after.join("capture.json"), "").json(), report);
    let table = against(&edited, "--tolerance 1e-6").fails(&["first value that departs is blk.1.out"]).stdout;
    assert!(table.lines().any(|line| line.contains("1.000000") && line.ends_with("blk.0.out")), "{table}");

    against(&edited, "-p Help").fails(&["another prompt"]);
    against(&edited, "").option("--out", &before).fails(&["it is the input"]);
    against(&edited, "--value blk.0.kv.attend").fails(&["has none of these values"]);
    against(&fixture("glm-dsa.gguf"), "--value blk.0.out").fails(&["blk.0.out is [", "and was ["]);

    let damaged = scratch.llama(|file| file.edit_tensor("blk.0.ffn_down.weight", |tensor| tensor.data[..2].fill(0xff)));
    against(&damaged, "--tolerance 1000").fails(&["blk.0.out", "inf"]);
    let logits = fs::read(before.join("logits.npy")).unwrap();
    fs::write(before.join("logits.npy"), &logits[..logits.len() - 4]).unwrap();
    against(&fixture(LLAMA), "").fails(&["cannot read", "logits.npy"]);
}

#[test]
fn another_programs_arrays_are_compared_by_the_stated_measures() {
    let scratch = Scratch::new();
    fs::copy(fixture("llama-f16.logits.npy"), scratch.path("logits.npy")).unwrap();
    let line = capture(fixture(LLAMA), "--kv-dtype int4").option("--tokens", fixture("llama-f16.tokens"));
    let report = line.option("--against", scratch.path("")).option("--out", scratch.path("own")).json();

    let own = read_rows(&scratch.path("own/logits.npy"));
    let theirs = fixture_logits(LLAMA).concat();
    let pairs = Vec::from_iter(own.concat().into_iter().zip(theirs).map(|(a, b)| (f64::from(a), f64::from(b))));
    let sum = |term: fn(f64, f64) -> f64| pairs.iter().map(|&(a, b)| term(a, b)).sum::<f64>();
    let distances = pairs.iter().map(|(a, b)| (a - b).abs());
    let (position, largest) = distances.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    for (key, want) in [
        ("error", (sum(|a, b| (a - b).powi(2)) / sum(|_, b| b * b)).sqrt()),
        ("cosine", sum(|a, b| a * b) / sum(|a, _| a * a).sqrt() / sum(|_, b| b * b).sqrt()),
        ("max_difference", largest),
        ("row", (position / own[0].len()) as f64),
    ] {
        let got = report["departure"][key].as_f64().unwrap();
        assert!((got - want).abs() <= 1e-6 * want, "{key} is {got}, not {want}");
    }
}
