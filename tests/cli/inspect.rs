//! `dump`, `profile`, `check`, `capture` and `perplexity`.

use std::fs;

use serde_json::Value;
use tensorweld_formats::testing::Gguf;

use crate::support::*;

const BONSAI: &str = "bonsai2-pq2_0.gguf";

fn dump(model: impl AsRef<std::ffi::OsStr>, flags: &str) -> String {
    tensorweld("dump", model).flags(flags).succeeds().stdout
}

fn list<'v>(json: &'v Value, key: &str) -> impl Iterator<Item = &'v Value> {
    json[key].as_array().unwrap().iter()
}

#[test]
fn what_fuses_and_why_it_stops_is_pinned() {
    for name in ["bonsai2-pq2_0", "glm-dsa", "qwen35moe", "llama-f16"] {
        let fused = tensorweld("dump", fixture(&format!("{name}.gguf"))).flags("--stage fused --no-drafts").json();
        let step = |step: &Value| {
            let ops = list(step, "fused")
                .map(|line| line.as_str().unwrap().split([' ', '(']).skip_while(|&word| word != "=").nth(1).unwrap());
            let reasons = list(step, "stopped")
                .filter(|_| step["op"] == "matmul")
                .map(|why| format!("\n    {}", why.as_str().unwrap()));
            format!(
                "{}: {}{}\n",
                step["name"].as_str().unwrap(),
                Vec::from_iter(ops).join(" "),
                String::from_iter(reasons)
            )
        };
        assert!(list(&fused, "nodes").all(|step| list(step, "stopped").count() > 0));
        insta::assert_snapshot!(name, String::from_iter(list(&fused, "nodes").map(step)));
    }
}

#[test]
fn no_family_has_a_step_that_runs_on_the_reference() {
    let families =
        ["deepseek4", "gemma4", "glm-dsa", "glm5next", "nemotron_h_moe", "qwen35moe", "qwen4exp", "llama-f16"];
    for name in families {
        let plan = dump(fixture(&format!("{name}.gguf")), "--device cpu --stage plan");
        assert!(plan.contains("row program") && !plan.contains("reference"), "{name}");
    }
}

#[test]
fn a_window_takes_no_memory_for_each_token_and_blocks_take_a_row_for_several() {
    let per_token = |name: &str| {
        let info = tensorweld("info", fixture(name)).flags("--device cpu --no-drafts").json();
        info["cache_bytes_per_token"].as_u64().unwrap()
    };
    // Halves: one global layer's key and value of 64.
    assert_eq!(per_token("gemma4.gguf"), 2 * 128);
    // A latent of 64 and a key of 128 for every 4 tokens, and a page's room for one latent of the ratio 128.
    assert_eq!(per_token("deepseek4.gguf"), 2 * (64 + 128) / 4 + 2 * 64 / 64);
}

#[test]
fn a_gpu_leaves_the_table_of_n_grams_in_its_file() {
    let info = tensorweld("info", fixture("qwen4exp.gguf")).flags("--device cuda").json();
    let shares = list(&info, "placement").map(|share| (share["device"].clone(), share["weight_bytes"] == 0));
    assert_eq!(Vec::from_iter(shares), [("cuda:0".into(), false), ("cpu".into(), true)]);
}

#[test]
fn each_pass_shows_in_its_stage() {
    let counts = |op: &str| {
        ["graph", "rotated", "lowered", "shared"].map(|stage| {
            let graph = tensorweld("dump", fixture(BONSAI)).flags("--kv-dtype int8 --stage").flags(stage).json();
            list(&graph, "nodes").filter(|node| node["op"] == op).count()
        })
    };
    let [graph, rotated, lowered, shared] = counts("hadamard");
    let quantisations = counts("quantise");
    assert!(graph == 0 && graph < rotated && rotated < shared && shared < lowered && quantisations[..2] == [0, 0]);
}

#[test]
fn a_stored_dump_gives_every_format_without_its_model() {
    let scratch = Scratch::new();
    for flags in
        ["--stage lowered", "--stage fused", "--shape prefill", "--device cuda", "--device wgpu:9,cpu --split 1,1"]
    {
        let stored = scratch.path("dump.json");
        tensorweld("dump", fixture(LLAMA)).flags(flags).flags("--format json").option("--out", &stored).succeeds();
        for format in ["--format text", "--format json", "--format dot"] {
            assert_eq!(dump(&stored, format), dump(fixture(LLAMA), &format!("{flags} {format}")), "{flags} {format}");
        }
        assert_eq!(dump(&stored, "--format html").contains("__global__"), flags.contains("cuda"));
    }
    tensorweld("dump", scratch.file("new.json", r#"{"version": 2, "steps": 1}"#)).fails(&["new.json", "version 2"]);
    tensorweld("dump", scratch.file("other.json", r#"{"version": 1}"#)).fails(&["not a dump"]);
}

/// These files were written by the first release that had each format, and must open in every later one.
#[test]
fn files_of_version_1_still_open() {
    let stored = |name| fixture("../stored").join(name);
    assert!(dump(stored("graph-1.json"), "").contains("output logits"));
    assert!(dump(stored("plan-1.json"), "").contains("blk.0.attn_q.linear"));
    assert!(tensorweld("profile", stored("profile-1.json")).succeeds().stdout.contains("blk.*.attn_q.linear"));
}

#[test]
fn a_hostile_name_stays_text_in_every_format() {
    let scratch = Scratch::new();
    let stored = dump(fixture(LLAMA), "--stage graph --json").replace("token_embd.embed", r#"</script><b>\"\\"#);
    let stored = scratch.file("graph.json", stored);
    let page = dump(&stored, "--format html");
    assert!(
        page.matches("</script>").count() == 2 && !page.contains("<b>") && page.contains(r"\u003c/script>\u003cb>")
    );
    assert!(dump(&stored, "--format dot").contains(r#"label="</script><b>\"\\\nembed""#));
}

#[test]
fn a_profile_counts_the_weights_that_a_step_reads_and_can_be_stored_and_compared() {
    let scratch = Scratch::new();
    let [saved, trace, roofline] = ["saved.json", "trace", "roofline.svg"].map(|name| scratch.path(name));
    let profile = |flags| tensorweld("profile", fixture(LLAMA)).flags("-r 2").flags(flags);
    let decode =
        profile("--depth 10").option("--out", &saved).option("--trace", &trace).option("--roofline", &roofline).json();
    let sum =
        |profile: &Value, of: &str, key: &str| list(profile, of).map(|step| step[key].as_u64().unwrap()).sum::<u64>();

    // Of the embedding, a token reads one row.
    let tensors = Gguf::load(fixture(LLAMA)).tensors;
    let read = |tensor: &tensorweld_formats::testing::Tensor| {
        if tensor.name == "token_embd.weight" { 2 * tensor.shape[0] } else { tensor.data.len() as u64 }
    };
    let weights = tensors.iter().map(read).sum::<u64>();
    let counted = sum(&decode, "steps", "weight_bytes");
    assert!(
        counted.abs_diff(weights) < weights / 100 && sum(&decode, "steps", "bytes") > counted,
        "{counted} for {weights}"
    );
    assert_eq!(sum(&decode, "kinds", "operations"), sum(&decode, "steps", "operations"));
    assert!(list(&decode, "steps").all(|step| step["seconds"].as_f64() > Some(0.0)));
    let losses =
        list(&decode, "kinds").map(|kind| kind["ideal_seconds"].as_f64().unwrap() - kind["seconds"].as_f64().unwrap());
    assert!(losses.is_sorted());

    let events: Value = serde_json::from_slice(&fs::read(trace).unwrap()).unwrap();
    assert!(
        list(&events, "traceEvents")
            .filter(|it| it["ph"] == "X")
            .map(|it| &it["name"])
            .eq(list(&decode, "steps").map(|it| &it["name"]))
    );
    assert!(fs::read_to_string(roofline).unwrap().contains("blk.*.ffn_gate.linear</text>"));
    assert_eq!(tensorweld("profile", &saved).json(), decode);
    let difference =
        profile("--shape prefill --batch 8 --device reference").option("--against", &saved).succeeds().stdout;
    assert!(
        difference.contains("1 token at depth 10\nafter: ")
            && difference.contains("8 tokens at depth 0")
            && difference.contains("wall time")
    );
    profile("-p 9 --batch 8").fails(&["1 to 8 tokens"]);
}

#[test]
fn every_kind_of_model_passes_its_check_and_damaged_weights_do_not() {
    for (name, flags) in [
        (BONSAI, "-p 8"),
        ("glm-dsa.gguf", "-p 40 --kv-dtype int8"),
        ("qwen35moe.gguf", "-p 8 --device cpu,cpu"),
        // The reference takes all the tokens in one step, which its windows must have room for.
        ("gemma4.gguf", "-p 600"),
        (LLAMA, ""),
    ] {
        let report = tensorweld("check", fixture(name)).flags(flags).json();
        assert!(
            report["ok"] == true && list(&report, "steps").any(|step| step["error"].as_f64() > Some(0.0)),
            "{name}"
        );
    }
    tensorweld("check", fixture(LLAMA)).flags("--tolerance 0").fails(&["first step that departs"]);
    let scratch = Scratch::new();
    let damaged = scratch.llama(|file| file.edit_tensor("blk.1.ffn_down.weight", |tensor| tensor.data[..2].fill(0xff)));
    let report = tensorweld("check", damaged).flags("--json").fails(&["blk.1.ffn_down.linear", "not finite"]).stdout;
    assert!(report.starts_with(r#"{"ok":false"#));
}

#[test]
fn a_check_runs_the_prompt_that_it_is_given() {
    let scratch = Scratch::new();
    // Only a sequence with token 7 reads the damaged row.
    let row_bytes = 2 * 96;
    let damaged = scratch
        .llama(|file| file.edit_tensor("token_embd.weight", |tensor| tensor.data[7 * row_bytes..][..2].fill(0xff)));
    let check = |ids| tensorweld("check", &damaged).option("--tokens", scratch.file("ids", ids));
    assert!(check("5 6 8").succeeds().stderr.contains("checking 3 tokens"));
    check("5 6 7").fails(&["token_embd.embed", "not finite"]);
    check("5 6").flags("-p 3").fails(&["cannot be used with"]);

    let check = |flag, value| tensorweld("check", fixture(LLAMA)).option(flag, value).json();
    assert_eq!(check("-p", "Hello there"), check("--prompt", "Hello there"));
    assert_eq!(check("-p", "2"), check("--prompt-tokens", "2"));
    assert_ne!(check("-p", "2"), check("--prompt", "2"));
}

#[test]
fn the_ending_of_an_output_chooses_its_format() {
    let scratch = Scratch::new();
    let write = |name, flags| tensorweld("dump", fixture(LLAMA)).flags(flags).option("--out", scratch.path(name));
    for (name, flags, format) in [
        ("plan.HTML", "", "html"),
        ("plan.json", "", "json"),
        ("plan.gv", "", "dot"),
        ("plan.log", "", "text"),
        ("named.html", "--format dot", "dot"),
    ] {
        write(name, flags).succeeds();
        let expected = dump(fixture(LLAMA), &format!("--format {format}"));
        assert_eq!(fs::read_to_string(scratch.path(name)).unwrap(), expected, "{name}");
    }
    write("plan.svg", "").fails(&["Graphviz"]);
}

#[test]
fn a_profile_is_laid_over_the_page_of_its_own_plan_alone() {
    let scratch = Scratch::new();
    let outputs = ["times.json", "times.html", "times.svg", "times.txt"].map(|name| scratch.path(name));
    let model = fixture("glm-dsa.gguf");
    let line = tensorweld("profile", &model).flags("-r 1 -p 3 --device cpu,cpu");
    let table = outputs.iter().fold(line, |line, path| line.option("--out", path)).succeeds().stdout;
    let [json, page, roofline, text] = outputs.each_ref().map(|path| fs::read_to_string(path).unwrap());
    assert!(roofline.contains("</svg>") && text == table);

    let data = page.lines().find_map(|line| line.strip_prefix(r#"<script id="data" type="application/json">"#));
    let data: Value = serde_json::from_str(data.unwrap().trim_end_matches("</script>")).unwrap();
    let profile: Value = serde_json::from_str(&json).unwrap();
    assert!(list(&data[2], "steps").eq(list(&profile, "steps").filter(|step| step["op"] != "sample")));

    let overlay = |model, flags| tensorweld("dump", model).flags(flags).option("--profile", &outputs[0]);
    assert!(overlay(&model, "--device cpu,cpu").succeeds().stdout == page);
    overlay(&model, "--stage shared").fails(&["stage fused or plan"]);
    overlay(&model, "--json").fails(&["only for --format html"]);
    overlay(&fixture(LLAMA), "").fails(&["glm-dsa.gguf has a step", "that this dump lacks"]);
    tensorweld("profile", &outputs[0]).option("--out", &outputs[1]).fails(&["dump MODEL --profile"]);
}

#[test]
fn values_are_captured_whether_or_not_they_reach_memory() {
    let scratch = Scratch::new();
    let capture = |names: &str| {
        let line = tensorweld("capture", fixture("glm-dsa.gguf"))
            .flags("--activations f32 --kv-dtype f32 --value")
            .flags(names);
        line.option("--tokens", fixture("glm-dsa.tokens")).option("--out", scratch.path("out"))
    };
    let paths = capture("logits,blk.0.ffn_gate.linear,blk.0.ffn_gate.sigmoid,output.weight").succeeds().stdout;
    let [logits, gate, sigmoid, head] =
        Vec::from_iter(paths.lines().map(|path| read_rows(path.as_ref()))).try_into().unwrap();
    assert!(
        logits
            .concat()
            .iter()
            .zip(fixture_logits("glm-dsa.gguf").concat())
            .all(|(got, want)| (got - want).abs() < 1e-3)
    );
    assert!(gate.concat().iter().zip(sigmoid.concat()).all(|(x, y)| (1.0 / (1.0 + (-x).exp()) - y).abs() < 1e-6));
    assert_eq!((gate.len(), head.len()), (logits.len(), logits[0].len()));
    capture("blk.0.ffn_gate.linaer").fails(&["nearest are blk.0.ffn_gate.linear"]);
}

#[test]
fn perplexity_and_kl_follow_their_definitions() {
    let scratch = Scratch::new();
    let tokens = fixture_tokens(LLAMA);
    let rows = fixture_logits(LLAMA);
    let run =
        |flags| tensorweld("perplexity", fixture(LLAMA)).option("--tokens", fixture("llama-f16.tokens")).flags(flags);
    let probabilities = |row: &[f32]| {
        let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
        Vec::from_iter(row.iter().map(|&logit| f64::from(logit).exp() / total))
    };
    let scored = || tokens.len() / 2..tokens.len() - 1;
    let mean = |of: &dyn Fn(usize) -> f64| scored().map(of).sum::<f64>() / scored().len() as f64;
    let want = mean(&|at| -probabilities(&rows[at])[tokens[at + 1] as usize].ln()).exp();
    let is_near = |got: &Value, want: f64| (got.as_f64().unwrap() / want - 1.0).abs() < 1e-4;
    assert!(is_near(&run("--kv-dtype f32").option("--out", scratch.path("own.npy")).json()["perplexity"], want));

    run("--kv-dtype int4").option("--out", scratch.path("coarse.npy")).succeeds();
    let coarse = read_rows(&scratch.path("coarse.npy"));
    let kl = mean(&|at| {
        probabilities(&rows[at]).iter().zip(probabilities(&coarse[at])).map(|(p, q)| p * (p / q).ln()).sum()
    });
    let report = run("--kv-dtype int4").option("--against", fixture("llama-f16.logits.npy")).json();
    assert!(kl > 1e-4 && is_near(&report["kl"]["mean"], kl) && is_near(&report["saved_perplexity"], want), "{report}");
    run("--window 8 --windows 2").option("--against", scratch.path("own.npy")).fails(&["own.npy", "expected [16, "]);

    // The same count of other tokens, against a baseline with a label and against transformers', which has none.
    let against = |ids: &[u32], baseline| {
        let ids = scratch.file("other.tokens", String::from_iter(ids.iter().map(|id| format!("{id} "))));
        tensorweld("perplexity", fixture(LLAMA)).option("--tokens", ids).option("--against", baseline)
    };
    let mut other = tokens.clone();
    other[3] ^= 1;
    against(&tokens, scratch.path("own.npy")).succeeds();
    against(&other, scratch.path("own.npy")).fails(&["another text", "token 3"]);
    other.reverse();
    against(&other, fixture("llama-f16.logits.npy")).fails(&["another text"]);
    run("--window 8 --windows 2").option("--out", scratch.path("short.npy")).succeeds();
    run("--window 16 --windows 1").option("--against", scratch.path("short.npy")).fails(&["--window 8, not 16"]);
    run("--window 1").fails(&["no token is left"]);
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(command("completions").flags(shell).succeeds().stdout.contains("kv-dtype"), "{shell}");
    }
}
