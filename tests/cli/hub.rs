//! Hub ids, against a stand-in for the hub on loopback.

mod mock;

use std::fs;
use std::path::Path;

use tensorweld_formats::testing::Gguf;

use self::mock::*;
use crate::support::*;

#[test]
fn an_id_downloads_one_quantisation_says_which_and_then_needs_no_network() {
    let hub = Hub::with_ggufs(&["m-F16.gguf", "m-PQ2_0.gguf"]);
    hub.state().commits[0].push(("m-mmproj-PQ2_0.gguf".into(), Gguf::new("clip").to_bytes()));
    let first = hub.tensorweld("run", REPO).flags("-p Hi -n 4 --seed 1").succeeds();
    assert!(first.stderr.contains("using m-PQ2_0.gguf") && first.stderr.contains("downloading m-PQ2_0.gguf"));
    assert_eq!(hub.state().downloads, ["m-PQ2_0.gguf", "m-mmproj-PQ2_0.gguf"]);

    hub.state().requests = 0;
    assert_eq!(hub.tensorweld("run", REPO).flags("-p Hi -n 4 --seed 1").succeeds().stdout, first.stdout);
    hub.tensorweld("info", "acme/tiny:pq2_0").succeeds();
    hub.tensorweld("pull", REPO).env("HF_HUB_OFFLINE", "1").succeeds();
    hub.tensorweld("info", "acme/tiny:F16").env("HF_HUB_OFFLINE", "1").fails(&["HF_HUB_OFFLINE"]);
    assert_eq!(hub.state().requests, 0);
}

#[test]
fn pull_prints_a_path_in_the_cache_and_fetches_nothing_twice() {
    let hub = Hub::with_ggufs(&["m-F16.gguf", "small/m-Q8_0.gguf"]);
    let cache = hub.home.path("elsewhere");
    for _ in 0..2 {
        let path = hub.tensorweld("pull", "acme/tiny:Q8_0").env("HF_HUB_CACHE", &cache).succeeds().stdout;
        assert!(Path::new(path.trim_end()).starts_with(&cache), "{path}");
        assert_eq!(fs::read(path.trim_end()).unwrap(), fs::read(fixture(LLAMA)).unwrap());
    }
    assert_eq!(hub.state().downloads, ["small/m-Q8_0.gguf"]);

    let listed = command("models").env("HF_HUB_CACHE", &cache).json();
    let [model] = &listed["models"].as_array().unwrap()[..] else { panic!("{listed}") };
    let again = hub.tensorweld("pull", model["id"].as_str().unwrap()).env("HF_HUB_CACHE", &cache).succeeds().stdout;
    assert_eq!(model["path"], again.trim_end());
}

#[test]
fn a_quantisation_stays_cached_when_the_repository_moves_on() {
    let hub = Hub::with_ggufs(&["m-F16.gguf", "m-Q8_0.gguf"]);
    hub.tensorweld("pull", "acme/tiny:F16").succeeds();
    let files = hub.state().commits[0].clone();
    hub.state().commits.push(files);
    hub.tensorweld("pull", "acme/tiny:Q8_0").succeeds();
    hub.tensorweld("info", "acme/tiny:F16").env("HF_HUB_OFFLINE", "1").succeeds();
}

#[test]
fn a_safetensors_download_takes_only_what_it_needs_and_goes_on_after_a_failure() {
    let hub = Hub::with_safetensors();
    hub.state().faults = [None, Some(Fault::Status(403, "0"))].into();
    hub.tensorweld("pull", REPO).fails(&["refused access"]);
    let tokens = ids(&hub.tensorweld("tokenize", REPO).stdin(PROMPT).succeeds().stdout);
    assert_eq!(tokens[..30], fixture_tokens("qwen3-sharded")[..30]);

    let downloads = &hub.state().downloads;
    assert_eq!(downloads.len(), fs::read_dir(fixture("qwen3-sharded")).unwrap().count(), "{downloads:?}");
}

#[test]
fn a_download_outlasts_breaks_stalls_and_busy_servers_and_gets_no_byte_twice() {
    let model = fs::read(fixture(LLAMA)).unwrap();
    let hub = Hub::with_ggufs(&["m.gguf"]);
    let date = "Sun, 06 Nov 1994 08:49:37 GMT";
    let faults = [Fault::Break(1000), Fault::Status(429, "1"), Fault::Stall(500), Fault::Status(503, date)];
    hub.state().faults = faults.map(Some).into();
    let output = hub.tensorweld("pull", REPO).env("HF_HUB_DOWNLOAD_TIMEOUT", "1").succeeds();
    for said in ["429 Too Many Requests; trying again in 1.0 s", "at byte 1500 (nothing arrived for 1 s)"] {
        assert!(output.stderr.contains(said), "{}", output.stderr);
    }
    assert!(fs::read(output.stdout.trim_end()).unwrap() == model);
    assert_eq!(hub.state().bytes_sent, model.len());
}

#[test]
fn a_server_that_stays_busy_or_keeps_sending_damage_is_named() {
    let hub = Hub::with_ggufs(&["m.gguf"]);
    for (faults, cause) in [
        (vec![Fault::Status(429, "0"); 5], "429 Too Many Requests"),
        (vec![Fault::Status(429, "86400")], "a wait of 86400 seconds"),
        (vec![Fault::Damage; 2], "another SHA-256"),
    ] {
        hub.state().faults = faults.into_iter().map(Some).collect();
        hub.tensorweld("pull", "acme/tiny:m.gguf").fails(&[cause]);
        assert!(hub.state().faults.is_empty());
    }
    hub.tensorweld("info", "acme/tiny:m.gguf").env("HF_HUB_OFFLINE", "1").fails(&["HF_HUB_OFFLINE"]);
}

#[test]
fn a_later_pull_goes_on_where_one_failed_and_a_damaged_file_starts_again() {
    let model = fs::read(fixture(LLAMA)).unwrap();
    for (ignores_ranges, damage, more) in [(false, false, 0), (true, false, 1000), (false, true, model.len())] {
        let hub = Hub::with_ggufs(&["m.gguf"]);
        hub.state().ignores_ranges = ignores_ranges;
        hub.state().faults = [Fault::Break(1000), Fault::Status(403, "0")].map(Some).into();
        hub.tensorweld("pull", "acme/tiny:m.gguf").fails(&["refused access"]);
        let blobs = || fs::read_dir(hub.cached("blobs")).unwrap().map(|blob| blob.unwrap().path());
        if damage {
            fs::write(blobs().next().unwrap(), [0; 1000]).unwrap();
        }
        assert!(fs::read(hub.pull("acme/tiny:m.gguf")).unwrap() == model);
        assert_eq!(Vec::from_iter(blobs()), [hub.cached("blobs").join(sha256(&model))]);
        assert_eq!(hub.state().bytes_sent, model.len() + more);
    }
}

#[test]
fn a_huge_file_is_asked_for_in_ranges_that_the_hub_serves() {
    let hub = Hub::with_ggufs(&["m.gguf"]);
    hub.state().claimed_size = Some(400_000_000_000);
    hub.tensorweld("pull", "acme/tiny:m.gguf").fails(&[]);
    assert!((1 << 20..50_000_000_000).contains(&hub.state().longest_range));
}

/// The files of the main branch, with other weights in one shard.
fn retrained(hub: &Hub) -> Files {
    let mut files = hub.state().commits[0].clone();
    let (_, shard) = files.iter_mut().find(|(name, _)| name == "part #2.safetensors").unwrap();
    for byte in shard.iter_mut().rev().take(4096) {
        *byte = 0;
    }
    files
}

#[test]
fn a_pull_takes_one_commit_and_the_next_brings_only_what_changed() {
    let hub = Hub::with_safetensors();
    hub.state().next_commit = Some(retrained(&hub));
    for index in [0, 1] {
        hub.state().downloads.clear();
        let snapshot = hub.pull(REPO);
        assert_eq!(snapshot, hub.cached("snapshots").join(commit(index)));
        assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), commit(index));
        for file in fs::read_dir(&snapshot).unwrap().map(Result::unwrap) {
            let held = (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap());
            assert!(hub.state().commits[index].contains(&held), "{} of commit {index}", held.0);
        }
        let offline = hub.tensorweld("pull", REPO).env("HF_HUB_OFFLINE", "1").succeeds().stdout;
        assert_eq!(Path::new(offline.trim_end()), snapshot);
    }
    assert_eq!(hub.state().downloads, ["part #2.safetensors"]);
}

#[test]
fn a_revision_has_its_own_snapshot_and_never_stands_in_for_the_main_branch() {
    let hub = Hub::with_ggufs(&["m-F16.gguf", "m-Q8_0.gguf"]);
    let files = hub.state().commits[0].clone();
    hub.state().commits.push(files);
    hub.pull("acme/tiny:Q8_0");
    for revision in [&commit(0), "v1", "refs/pr/1"] {
        let id = format!("acme/tiny@{revision}:F16");
        assert_eq!(hub.pull(&id), hub.cached("snapshots").join(commit(0)).join("m-F16.gguf"));
        hub.tensorweld("info", &id).env("HF_HUB_OFFLINE", "1").succeeds();
        hub.tensorweld("info", "acme/tiny:F16").env("HF_HUB_OFFLINE", "1").fails(&["HF_HUB_OFFLINE"]);
    }
    let listed = hub.command("models").json();
    let ids = Vec::from_iter(listed["models"].as_array().unwrap().iter().map(|model| model["id"].as_str().unwrap()));
    assert_eq!(ids, ["acme/tiny:m-Q8_0.gguf", "acme/tiny@refs/pr/1:m-F16.gguf"]);
}

#[test]
fn a_snapshot_that_lacks_a_file_is_completed() {
    for (file, keeps_listing) in [("tokenizer.json", true), ("tokenizer.json", false), ("tokenizer_config.json", false)]
    {
        let hub = Hub::with_safetensors();
        let missing = hub.pull(REPO).join(file);
        fs::remove_file(missing.canonicalize().unwrap()).unwrap();
        if !keeps_listing {
            fs::remove_dir_all(hub.cached("trees")).unwrap();
        }
        if file == "tokenizer.json" {
            assert_eq!(hub.command("models").json()["models"], serde_json::json!([]));
        }
        hub.state().downloads.clear();
        hub.tensorweld("tokenize", REPO).stdin(PROMPT).succeeds();
        assert!(missing.exists());
        assert_eq!(hub.state().downloads, [file]);

        hub.state().requests = 0;
        hub.tensorweld("tokenize", REPO).stdin(PROMPT).succeeds();
        assert_eq!(hub.state().requests, 0);
    }
}

#[test]
fn neither_a_drafter_nor_a_lossy_file_becomes_the_model_even_when_it_is_cached() {
    let mut mtp_head = Gguf::load(fixture("deepseek4.gguf"));
    mtp_head.tensors.retain(|tensor| tensor.name.starts_with("blk.3."));
    let hub = Hub::with_ggufs(&["m-F16.gguf", "m-Q1_0.gguf"]);
    hub.state().commits[0].extend([
        ("m-Q4_K_M.gguf".into(), fs::read(fixture("../drafters/bonsai2-tied.gguf")).unwrap()),
        ("m-MTP-Q8_0.gguf".into(), mtp_head.to_bytes()),
    ]);
    assert!(hub.pull(REPO).ends_with("m-F16.gguf"));
    hub.tensorweld("pull", "acme/tiny:Q4_K_M").fails(&["no Q4_K_M file of the model"]);
    for name in ["m-Q4_K_M.gguf", "m-MTP-Q8_0.gguf", "m-Q1_0.gguf"] {
        fs::remove_dir_all(hub.cached("snapshots")).unwrap();
        assert!(hub.pull(&format!("acme/tiny:{name}")).ends_with(name));
        assert!(hub.tensorweld("info", REPO).succeeds().stderr.contains("using m-F16.gguf"), "{name}");
    }
}

#[test]
fn the_cache_and_the_login_token_are_where_python_has_them() {
    let hub = Hub::with_ggufs(&["m.gguf"]);
    hub.state().private = true;
    for (setting, folder) in [("~/a", "a"), ("$HOME/b", "b"), ("", ".cache/huggingface")] {
        let home = hub.home.path("user");
        fs::create_dir_all(home.join(folder)).unwrap();
        fs::write(home.join(folder).join("token"), format!("{TOKEN}\r\n")).unwrap();
        let pull = hub.tensorweld("pull", REPO).env("HF_HOME", setting).env("XDG_CACHE_HOME", "");
        let path = pull.env("HOME", &home).env("USERPROFILE", &home).succeeds().stdout;
        assert!(Path::new(&path).starts_with(home.join(folder).join("hub")), "{path}");
    }
}

#[test]
fn a_split_model_is_described_from_its_headers_and_pulled_whole() {
    let model = Gguf::load(fixture(LLAMA)).zeros("v.ballast", &[1 << 20], tensorweld_formats::Format::F32);
    let sizes = [0, 3, model.tensors.len() - 3];
    let parts = model.split(&sizes).into_iter().enumerate();
    let hub = Hub::serving(
        parts.map(|(at, part)| (format!("UD-IQ2/m-UD-IQ2-0000{}-of-00003.gguf", at + 1), part.to_bytes())).collect(),
    );
    let describe = || hub.tensorweld("info", "acme/tiny:UD-IQ2").flags("--context 64").json();
    let remote = describe();
    assert!(hub.state().bytes_sent < 300_000 && !hub.home.path("hf/hub/models--acme--tiny").exists());

    let run = |model: &str| hub.tensorweld("run", model).flags("-p Hi -n 4 --seed 1").succeeds().stdout;
    assert_eq!(run("acme/tiny:UD-IQ2"), run(fixture(LLAMA).to_str().unwrap()));
    for field in ["architecture", "parameters", "weight_bytes"] {
        assert!(!remote[field].is_null() && remote[field] == describe()[field], "{field}");
    }
}

#[test]
fn a_safetensors_model_is_described_from_its_headers() {
    let hub = Hub::with_safetensors();
    let [remote, local] =
        [REPO, fixture("qwen3-sharded").to_str().unwrap()].map(|model| hub.tensorweld("info", model).json());
    assert_eq!(remote["weight_bytes"].as_u64().unwrap(), local["weight_bytes"]);
}

#[test]
fn a_private_repository_needs_the_token() {
    let hub = Hub::with_ggufs(&["m.gguf"]);
    hub.state().private = true;
    hub.tensorweld("pull", REPO).fails(&["HF_TOKEN"]);
    hub.tensorweld("pull", REPO).env("HF_TOKEN", TOKEN).succeeds();
}

#[test]
fn what_the_hub_lacks_is_named() {
    let hub = Hub::with_ggufs(&["m-F16.gguf", "../m-Q4_0.gguf"]);
    hub.tensorweld("info", "acme/absent").fails(&["acme/absent is not a local file", "no such model"]);
    hub.tensorweld("pull", "acme/tiny:Q4_0").fails(&["no Q4_0 file of the model; it has m-F16.gguf"]);
    hub.tensorweld("pull", "acme/tiny@v9").fails(&["acme/tiny@v9", "no such revision"]);
    hub.tensorweld("pull", "tiny").fails(&["owner/repo"]);
}

#[test]
fn a_mistyped_path_is_not_taken_to_the_hub() {
    let hub = Hub::with_ggufs(&[]);
    fs::create_dir(hub.home.path("models")).unwrap();
    for path in ["absent.gguf", "downloads/absent.gguf", "./absent", "a/b/c"] {
        hub.tensorweld("info", path).fails(&["cannot read", path]);
    }
    hub.tensorweld("info", "models/absent").fails(&["models/absent: no such file or folder"]);
    assert_eq!(hub.state().requests, 0);
}

#[test]
fn a_url_names_a_model_and_so_does_its_short_name_once_it_is_cached() {
    let hub = Hub::with_ggufs(&["m-F16.gguf", "m-Q8_0.gguf"]);
    hub.tensorweld("info", "tiny").fails(&["tiny"]);
    // Whatever host a URL has, the files come from HF_ENDPOINT.
    let path = hub.pull("hf://acme/tiny/resolve/main/m-F16.gguf?download=true");
    assert!(path.ends_with("m-F16.gguf"));
    hub.state().requests = 0;
    for name in ["tiny", "TINY:f16", "m-F16"] {
        hub.tensorweld("info", name).succeeds();
    }
    assert_eq!(hub.state().requests, 0);
    hub.pull("tiny:Q8_0");
    hub.tensorweld("info", "tiny").fails(&["acme/tiny:m-F16.gguf, acme/tiny:m-Q8_0.gguf"]);
}

#[test]
fn models_gives_sizes_and_rm_frees_only_what_no_other_model_needs() {
    let hub = Hub::with_ggufs(&["m-F16.gguf", "m-Q8_0.gguf"]);
    let other = Gguf::load(fixture(LLAMA)).set("general.name", "another").to_bytes();
    hub.state().commits[0].push(("m-Q4_0.gguf".into(), other.clone()));
    let [twin, _, alone] =
        ["F16", "Q8_0", "Q4_0"].map(|quant| hub.pull(&format!("{REPO}:{quant}")).canonicalize().unwrap());
    let listed = || hub.command("models").json()["models"].take();
    assert_eq!(listed()[1]["bytes"], other.len());

    hub.tensorweld("rm", "m-Q4_0").succeeds();
    // The other two have the same bytes, and so the same blob.
    assert!(hub.tensorweld("rm", "acme/tiny:F16").succeeds().stdout.contains("freed 0 B"));
    assert_eq!((alone.exists(), twin.exists(), listed().as_array().unwrap().len()), (false, true, 1));
    hub.tensorweld("info", "tiny").env("HF_HUB_OFFLINE", "1").succeeds();

    for absent in ["acme/tiny:F16", "acme/other", twin.to_str().unwrap()] {
        hub.tensorweld("rm", absent).fails(&["is not a model in the hub's cache"]);
    }
    hub.tensorweld("rm", REPO).succeeds();
    assert!(!twin.exists() && listed().as_array().unwrap().is_empty());
}
