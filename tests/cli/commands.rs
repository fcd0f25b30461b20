//! `tokenize`, `logits`, `bench`, `info` and `dump`.

use std::path::Path;

use serde_json::{Value, json};
use tensorweld_formats::testing::Gguf;

use crate::support::*;

fn assert_logits(model: &Path, tokens: &Path, expected: &[Vec<f32>]) {
    let scratch = Scratch::new();
    let command = tensorweld("logits", model).flags("--activations f32 --kv-dtype f32 --batch 7");
    assert_eq!(command.option("--tokens", tokens).option("--out", scratch.path("out.npy")).succeeds().stdout, "");
    let rows = read_rows(&scratch.path("out.npy"));
    assert_eq!((rows.len(), rows[0].len()), (expected.len(), expected[0].len()));
    for (got, want) in rows.iter().zip(expected) {
        let error: f32 = got.iter().zip(want).map(|(a, b)| (a - b).powi(2)).sum();
        assert!(error.sqrt() <= 2e-4 * want.iter().map(|x| x * x).sum::<f32>().sqrt());
    }
}

#[test]
fn info_predicts_the_traffic_and_the_speed_of_each_placement() {
    let info = |flags: &str| {
        tensorweld("info", fixture("glm-dsa.gguf")).flags("--batch 64 --threads 2 --no-drafts").flags(flags)
    };
    let predicted =
        |flags: &str, phase: &str, field: &str| info(flags).json()["prediction"][phase][field].as_f64().unwrap();
    // Six experts, whose outputs are padded to 64, are streamed for 64 tokens. Two layers are F16, and one is Q4_0 and Q8_0.
    let streaming = "--device cuda --cpu-experts all --expert-cache 0 --stream-experts always";
    assert_eq!(
        predicted(streaming, "prefill", "link_bytes_per_token"),
        f64::from(6 * (2 * (2 * 128 + 64) + 2 * 36 + 34))
    );
    // A row of 64 floats leaves one card and enters the next, at least.
    assert!(predicted("--device cuda:0,cuda:1", "decode", "link_bytes_per_token") >= 2.0 * 256.0);
    assert_eq!(predicted("--device cuda", "decode", "link_bytes_per_token"), 0.0);

    let machines = "--device cuda --machines 2";
    let by_tensors = "--device cuda --machines 2 --split-mode tensor";
    let [layers, tensors] = [machines, by_tensors].map(|flags| predicted(flags, "decode", "network_bytes_per_token"));
    assert!(256.0 <= layers && layers < tensors, "{layers} and {tensors}");
    assert!(predicted(machines, "decode", "tok_s") > predicted(by_tensors, "decode", "tok_s"));
    let text = info(machines).succeeds().stdout;
    assert!(
        ["\npredicted     prefill ", "\nassuming", "the network carries 1.25 GB/s"]
            .iter()
            .all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
fn tokenize_prints_the_ids_of_stdin() {
    for model in [LLAMA, "bonsai2-pq2_0.gguf", "qwen3-sharded"] {
        let printed = tensorweld("tokenize", fixture(model)).stdin(PROMPT).succeeds().stdout;
        let tokens = ids(&printed);
        assert!(tokens.len() > 30 && fixture_tokens(model).starts_with(&tokens), "{model}: {printed}");
    }
    assert_eq!(tensorweld("tokenize", fixture(LLAMA)).succeeds().stdout, "\n");
}

#[test]
fn logits_are_those_of_transformers() {
    for model in [LLAMA, "qwen3-sharded"] {
        assert_logits(&fixture(model), &fixture(model).with_extension("tokens"), &fixture_logits(model));
    }
}

#[test]
fn token_files_may_come_from_windows() {
    let scratch = Scratch::new();
    let text: String = fixture_tokens(LLAMA)[..3].iter().map(|id| format!("{id}\r\n")).collect();
    let text = format!("\u{feff}{text}");
    for bytes in [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        assert_logits(&fixture(LLAMA), &scratch.file("ids", bytes), &fixture_logits(LLAMA)[..3]);
    }
}

#[test]
fn only_text_commands_need_a_tokenizer() {
    let scratch = Scratch::new();
    let model = scratch.llama(|file| file.set("tokenizer.ggml.pre", "novel").set("tokenizer.chat_template", "{% if"));
    assert_logits(&model, &fixture(LLAMA).with_extension("tokens"), &fixture_logits(LLAMA));
    tensorweld("bench", &model).flags("-p 2 -n 1 -r 1").succeeds();
    tensorweld("info", &model).succeeds();
    tensorweld("dump", &model).succeeds();
    tensorweld("tokenize", &model).fails(&["novel"]);
    tensorweld("run", &model).flags("-p Hi").fails(&["novel"]);
}

#[test]
fn bench_reports_both_speeds_at_any_depth_and_width() {
    for model in [LLAMA, "qwen35-fused.gguf"] {
        let report = tensorweld("bench", fixture(model))
            .flags("-p 9 -n 2 -r 2 --depth 5 --parallel 3 --batch 4 --context 14")
            .json();
        assert!(
            report["prefill_tok_s"].as_f64() > Some(0.0) && report["decode_tok_s"].as_f64() > Some(0.0),
            "{report}"
        );
    }
    let decode_only = tensorweld("bench", fixture(LLAMA)).flags("-p 0 -n 2").succeeds().stdout;
    assert!(decode_only.starts_with("decode") && decode_only.lines().count() == 1, "{decode_only}");
}

#[test]
fn info_counts_what_is_in_the_file() {
    let tensors = Gguf::load(fixture(LLAMA)).tensors;
    let parameters: u64 = tensors.iter().map(|tensor| tensor.shape.iter().product::<u64>()).sum();
    let bytes: usize = tensors.iter().map(|tensor| tensor.data.len()).sum();
    let scratch = Scratch::new();
    let model = scratch.llama(|file| file.set("llama.context_length", 1234));

    let info = tensorweld("info", &model).json();
    let fields = ["architecture", "parameters", "weight_bytes", "context_length"].map(|field| &info[field]);
    assert_eq!(json!(fields), json!(["llama", parameters, bytes, 1234]));
    assert!(tensorweld("info", &model).succeeds().stdout.contains("llama"));
}

#[test]
fn dump_lists_named_nodes_and_fusion_leaves_fewer() {
    let count = |flags: &str| {
        let dump = tensorweld("dump", fixture(LLAMA)).flags(flags).flags("--format json").succeeds().stdout;
        let dump: Value = serde_json::from_str(&dump).unwrap();
        let nodes = dump["nodes"].as_array().unwrap();
        assert!(nodes.iter().all(|node| node["name"].is_string() && node["op"].is_string()), "{flags}");
        nodes.len()
    };
    assert!(count("--stage fused") < count("--stage graph"));
    assert!(count("--stage plan --shape prefill") > 0);
}

#[test]
fn info_places_a_model_on_devices_of_stated_sizes() {
    let info =
        |flags| tensorweld("info", fixture("glm-dsa.gguf")).flags("--batch 16 --device cuda:0,cuda:1").flags(flags);
    let sized = info("").option("--memory-limit", "40MB, 0.01 GiB").flags("--split 3,1 --cpu-experts all").json();
    let shares = sized["placement"].as_array().unwrap();
    let column = |field: &str| shares.iter().map(|share| share[field].to_string()).collect::<Vec<_>>().join(" ");
    assert_eq!(column("device"), r#""cuda:0" "cuda:1" "cpu""#);
    assert_eq!([column("first_layer"), column("layers"), column("expert_layers")], ["0 3 0", "3 1 0", "0 0 4"]);
    // The MTP head has experts too, and a latent for each token.
    assert_eq!(sized["draft_cache_bytes_per_token"], 2 * 80);
    assert!(column("limit_bytes").starts_with("40000000 10737418 "));
    assert!(shares.iter().all(|share| share["full_memory_bytes"].as_u64() <= share["limit_bytes"].as_u64()));
    // In halves: four latents of 64 + 16, and three indexer keys of 32.
    assert_eq!(sized["cache_bytes_per_token"], 2 * (4 * 80 + 3 * 32));
    assert!(sized["context"].as_u64() < sized["context_length"].as_u64() && sized["refusal"].is_null());

    assert!(info("--memory-limit 1kb").succeeds().stdout.contains("\ndoes not fit"));
    info("--memory-limit lots").fails(&["lots", "such as 24GB"]);
    info("--memory-limit 1GB,1GB,1GB").fails(&["3 sizes", "--device cuda:0,cuda:1,cuda:2"]);
}

#[test]
fn a_model_runs_within_the_memory_limit_that_its_refusal_offered() {
    let run = |limit: &str| {
        tensorweld("run", fixture("glm-dsa.gguf")).flags("--raw -p Hi -n 2").option("--memory-limit", limit)
    };
    let refusal = run("100kB").fails(&["too little memory", "--memory-limit allows 100 kB"]).stderr;
    let offered = refusal.rsplit("--memory-limit ").next().unwrap().split([',', '\n']).next().unwrap();
    assert!(run(offered).succeeds().stderr.contains("the context is cut from 1048576 to "));
}

#[test]
fn a_plan_for_several_devices_shows_each_transfer() {
    let plan = tensorweld("dump", fixture(LLAMA)).flags("--device cuda,cpu --split 1,1").json();
    let steps = plan["nodes"].as_array().unwrap();
    let cut = steps.iter().position(|step| step["op"] == "send").unwrap();
    assert_eq!(steps[cut + 1]["op"], "receive");
    assert!(steps.iter().enumerate().all(|(at, step)| step["device"] == usize::from(at > cut)));
}

#[test]
fn logits_with_mtp_are_those_of_the_mtp_head() {
    let scratch = Scratch::new();
    let name = "glm-dsa.gguf";
    let logits = |name: &str| {
        let logits = tensorweld("logits", fixture(name)).option("--tokens", fixture(name).with_extension("tokens"));
        logits.option("--out", scratch.path("out.npy")).flags("--mtp --activations f32 --kv-dtype f32")
    };
    logits(name).succeeds();
    let got = read_rows(&scratch.path("out.npy"));
    let want = read_rows(&fixture(name).with_extension("mtp.npy"));
    assert_eq!(got.len(), want.len());
    assert!(got.concat().iter().zip(want.concat()).all(|(got, want)| (got - want).abs() < 1e-3));
    logits(LLAMA).fails(&["no MTP head"]);
}

#[test]
fn a_drafter_changes_no_token_and_must_share_the_tokenizer() {
    let run =
        |flags| tensorweld("run", fixture(LLAMA)).flags("--raw -p Hello -n 80 --ignore-eos --seed 3").flags(flags);
    let plain = run("--no-drafts").json();
    let drafted = run("").option("--drafter", fixture(LLAMA)).json();
    assert!(drafted["tokens"] == plain["tokens"] && plain["drafted"] == 0 && drafted["accepted"].as_u64() > Some(0));

    let scratch = Scratch::new();
    let mut other = std::fs::read(fixture(LLAMA)).unwrap();
    let at = other.windows(18).position(|bytes| bytes == b"\x01\0\0\0\0\0\0\0!\x01\0\0\0\0\0\0\0\"").unwrap();
    other.swap(at + 8, at + 17);
    run("")
        .option("--drafter", scratch.file("other.gguf", other))
        .fails(&["other.gguf cannot draft", "differ at id 0"]);
    run("--decode-share 1").fails(&["decode share", "below 1"]);
}
