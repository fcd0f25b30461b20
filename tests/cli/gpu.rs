//! `devices`, the choice of a device, GPU plans and kernels, and models on every GPU at hand.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use tensorweld_driver::{AdapterKind, Api, testing};

use crate::support::*;

/// Two layers, of which one is recurrent, with rotated ternary weights.
const BONSAI: &str = "bonsai2-tied.gguf";

/// Hides every GPU from both APIs, and the emulated one too.
fn without_gpus(command: Invocation) -> Invocation {
    command.env("CUDA_VISIBLE_DEVICES", "-1").env("EMULATED_CUDA_INIT_RESULT", "100").env("WGPU_BACKEND", "noop")
}

/// The value of `--device` for each GPU at hand, with its kind.
fn gpus() -> Vec<(String, AdapterKind)> {
    let api = |api| if api == Api::Cuda { "cuda" } else { "wgpu" };
    testing::adapters()
        .iter()
        .map(|adapter| (format!("{}:{}", api(adapter.api), adapter.index), adapter.kind))
        .collect()
}

#[test]
fn devices_lists_the_cpu_and_each_gpu_by_the_name_that_selects_it() {
    let output = command("devices").succeeds();
    let listed = command("devices").json()["devices"].take();
    assert_eq!((&listed[0]["device"], &listed[0]["kind"]), (&json!("cpu"), &json!("cpu")));
    assert!(!output.stderr.contains("error"), "{}", output.stderr);
    for (device, kind) in gpus() {
        let entry = listed.as_array().unwrap().iter().find(|entry| entry["device"] == device).unwrap();
        assert_eq!((entry["kind"] == "software", &entry["unusable"]), (kind == AdapterKind::Software, &Value::Null));
        let name = entry["name"].as_str().unwrap();
        assert!(
            output.stdout.lines().any(|line| line.starts_with(&device) && line.contains(name)),
            "{}",
            output.stdout
        );
        let info = tensorweld("info", fixture(LLAMA)).option("--device", &device).json();
        assert!(info["device"].as_str().unwrap().starts_with(&format!("{device} ({name}")), "{info}");
    }

    let bare = without_gpus(command("devices")).json();
    assert_eq!(bare["devices"].as_array().unwrap().len(), 1);
    assert!(
        ["cuda", "wgpu"].iter().all(|api| bare["unavailable"][api].as_str().unwrap().contains("--device")),
        "{bare}"
    );
}

#[test]
fn auto_says_what_it_chose_and_never_takes_software() {
    let run = without_gpus(tensorweld("run", fixture(LLAMA))).flags("-p Hi -n 1 --device auto").succeeds();
    let said = run.stderr.lines().next().unwrap();
    assert!(said.starts_with("running on cpu (") && said.ends_with("): no GPU was found"), "{said}");

    let info = tensorweld("info", fixture(LLAMA)).flags("--device auto").json();
    assert!(info["device_reason"].is_string(), "{info}");
    let chosen = |(device, _): &(String, AdapterKind)| info["device"].as_str().unwrap().starts_with(device);
    assert!(!gpus().iter().filter(|(_, kind)| *kind == AdapterKind::Software).any(chosen), "{info}");
}

#[test]
fn a_named_gpu_that_is_missing_is_an_error_with_the_remedy() {
    let scratch = Scratch::new();
    let logits = tensorweld("logits", fixture(LLAMA)).option("--tokens", scratch.file("ids", "1 2"));
    without_gpus(logits.option("--out", scratch.path("out.npy"))).flags("--device cuda").fails(&["cuda:0", "--device"]);
    assert!(!scratch.path("out.npy").exists());

    let run = || tensorweld("run", fixture(LLAMA)).flags("-p Hi");
    assert_eq!(without_gpus(run()).flags("--device wgpu").fails(&["wgpu:0", "no GPU", "--device cpu"]).stdout, "");
    without_gpus(run()).env("TENSORWELD_DEVICE", "wgpu:1").fails(&["cannot use wgpu:1"]);
    for (device, _) in gpus() {
        let absent = format!("{}:99", &device[..4]);
        run().option("--device", &absent).fails(&[&absent, "no such device", &device]);
    }
}

#[test]
fn a_plan_for_a_gpu_counts_its_launches_with_no_gpu() {
    // A GEMM's rows are packed by a launch of their own.
    for (flags, bound) in [("--device cuda", 9), ("--device wgpu", 12), ("--device cuda --shape prefill", 13)] {
        let dump = || without_gpus(tensorweld("dump", fixture(BONSAI))).flags(flags);
        let plan = dump().json();
        let text = dump().succeeds().stdout;
        let steps = plan["nodes"].as_array().unwrap();
        let launches = |step: &Value| step["launches"].as_array().unwrap().len();
        let in_layer = |layer| {
            let named =
                steps.iter().filter(|step| step["name"].as_str().unwrap().starts_with(&format!("blk.{layer}.")));
            named.filter(|step| step["op"] != "select_rows").map(launches).sum::<usize>()
        };
        let total = steps.iter().map(launches).sum::<usize>();
        let most = in_layer(0).max(in_layer(1));
        assert!(4 < most && most <= bound && most < total, "{most} of {total}");
        assert_eq!((&plan["launches"], &plan["most_launches_per_layer"]), (&json!(total), &json!(most)));
        assert!(text.contains(&format!("\n{total} launches, at most {most} per layer, on ")), "{text}");
        assert_eq!(text.lines().filter(|line| line.starts_with("  launch ")).count(), total);
    }
}

#[test]
fn info_sizes_a_model_for_a_gpu_that_is_missing_and_says_so() {
    let info = |flags| without_gpus(tensorweld("info", fixture(LLAMA))).flags("--device cuda").flags(flags).json();
    let half = info("");
    let single = info("--kv-dtype f32");
    assert_eq!(half["device"], "cuda:0 (a typical GPU)");
    assert!(half["device_reason"].as_str().unwrap().starts_with("cannot use cuda:0: "));
    assert!(half["base_memory_bytes"].as_u64() > half["weight_bytes"].as_u64());
    // Two layers each keep a key and a value of 24 elements. For flash attention, halves are padded to 32.
    assert_eq!(single["cache_bytes_per_token"], 2 * 2 * 24 * 4);
    assert_eq!(half["cache_bytes_per_token"], 2 * 2 * 32 * 2);
}

#[test]
fn emit_writes_a_file_for_each_kernel_with_no_gpu() {
    let scratch = Scratch::new();
    for (language, extension, entry) in
        [("cuda", "cu", "__global__"), ("msl", "metal", "[[kernel]]"), ("wgsl", "wgsl", "@compute")]
    {
        let folder = scratch.path("new").join(language);
        let dump =
            without_gpus(tensorweld("dump", fixture(BONSAI))).option("--emit", language).option("--out", &folder);
        let printed = dump.succeeds().stdout;
        let files: BTreeSet<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(printed.lines().count(), files.len(), "{printed}");
        assert!(files.len() > 8 && printed.contains("sample_choose"), "{printed}");
        for file in files {
            let text = fs::read_to_string(&file).unwrap();
            let name = file.file_stem().unwrap().to_str().unwrap();
            assert!(file.extension().unwrap() == extension && text.contains(entry) && text.contains(name), "{file:?}");
        }
    }
}

#[test]
fn emit_leaves_out_what_a_gpu_leaves_to_the_cpu() {
    let scratch = Scratch::new();
    let dump = without_gpus(tensorweld("dump", fixture("qwen4exp.gguf"))).flags("--emit cuda");
    let printed = dump.option("--out", scratch.path("out")).succeeds().stdout;
    assert!(printed.contains("scan") && printed.contains("sample_choose"), "{printed}");
}

#[test]
fn emit_writes_for_the_architecture_that_is_named() {
    let scratch = Scratch::new();
    let has_wgmma = |architecture: &str| {
        let dump = without_gpus(tensorweld("dump", fixture(LLAMA))).flags("--emit cuda --batch 1");
        let printed = dump.option("--arch", architecture).option("--out", scratch.path(architecture)).succeeds().stdout;
        printed.lines().any(|file| fs::read_to_string(file).unwrap().contains("#define WARPGROUP"))
    };
    assert_eq!(["sm_90a", "sm_89"].map(has_wgmma), [true, false]);
}

#[test]
fn emit_refuses_what_it_cannot_do() {
    let scratch = Scratch::new();
    let dump = |flags| tensorweld("dump", fixture(LLAMA)).flags(flags);
    dump("--emit cuda").fails(&["required"]);
    dump("--emit glsl").option("--out", scratch.path("out")).fails(&["glsl", "cuda, msl, wgsl"]);
    dump("--emit cuda --arch sm_75").option("--out", scratch.path("out")).fails(&["sm_75", "sm_80, sm_86, sm_89"]);
    dump("--emit msl --arch sm_89").option("--out", scratch.path("out")).fails(&["only for --emit cuda"]);
    dump("--emit cuda --stage graph").option("--out", scratch.path("out")).fails(&["--stage"]);
    dump("--emit wgsl").option("--out", scratch.file("taken", "")).fails(&["cannot make the folder", "taken"]);
}

#[test]
fn run_and_bench_work_on_each_gpu() {
    for (device, kind) in gpus() {
        let on_gpu = |name| tensorweld(name, fixture(LLAMA)).option("--device", &device).flags("--batch 16");
        let run = on_gpu("run").flags("--raw -n 1 --temperature 0 --json").option("-p", PROMPT).succeeds();
        let reply: Value = serde_json::from_str(&run.stdout).unwrap();
        let row = &fixture_logits(LLAMA)[reply["prompt_tokens"].as_u64().unwrap() as usize - 1];
        assert_eq!(reply["tokens"], json!([(0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b]))]));
        assert_eq!(
            run.stderr.contains("software that imitates a GPU"),
            kind == AdapterKind::Software,
            "{}",
            run.stderr
        );

        let report = on_gpu("bench").flags("-p 20 -n 2 -r 1 --depth 2 --parallel 3").json();
        assert!(report["device"].as_str().unwrap().starts_with(&device), "{report}");
        assert!(report["prefill_tok_s"].as_f64() > Some(0.0) && report["decode_tok_s"].as_f64() > Some(0.0));
    }
}

#[test]
fn a_model_is_checked_and_profiled_on_each_gpu() {
    for (device, _) in gpus() {
        let on_gpu = |command| tensorweld(command, fixture(LLAMA)).option("--device", &device).flags("--batch 16");
        let report = on_gpu("check").flags("-p 20").json();
        assert!(
            report["ok"] == true && report["steps"][1]["device"].as_str().unwrap().starts_with(&device),
            "{report}"
        );

        let profile = on_gpu("profile").flags("-r 1").json();
        let is_timed = |step: &Value| step["op"] != "matmul" || step["seconds"].as_f64() > Some(0.0);
        assert!(profile["steps"].as_array().unwrap().iter().all(is_timed), "{profile}");
        assert!(profile["ceilings"][0]["bytes_per_second"].as_f64() > Some(0.0), "{profile}");
    }
}
