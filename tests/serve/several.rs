//! Several models in one server.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::{Value, json};
use tensorweld_formats::Format;

use crate::cli::{Invocation, Scratch, tensorweld};
use crate::script;
use crate::support::*;

/// The bytes of weights with which [`heavy`] pads a model.
const HEAVY_BYTES: usize = 3 * 96 * 32_768 * 4;
/// These flags leave room for one heavy model, but not for two.
const ROOM_FOR_ONE: &str = "--context 512 --batch 16 --memory-limit 80MB";

/// A model that answers with its own name, and has a large feed-forward layer.
fn heavy(name: &str) -> Vec<u8> {
    let mut model = script::saying(name).set("llama.feed_forward_length", 32_768u32);
    for (matrix, shape) in [("gate", [32_768, 96]), ("up", [32_768, 96]), ("down", [96, 32_768])] {
        let tensor = format!("blk.0.ffn_{matrix}.weight");
        model = model.remove_tensor(&tensor).zeros(&tensor, &shape, Format::F32);
    }
    model.to_bytes()
}

fn serve_heavy(scratch: &Scratch, names: &[&str]) -> Invocation {
    let file = |name: &str| scratch.file(&format!("{name}.gguf"), heavy(name));
    names[1..].iter().fold(tensorweld("serve", file(names[0])), |serve, name| serve.option("--also", file(name)))
}

fn request(route: &str, model: &str) -> Value {
    body(route, "?", json!({"model": model}))
}

/// Asks a model, and checks that it is the one that answers.
#[track_caller]
fn ask(server: &Server, model: &str) {
    let reply = server.ask(CHAT, &request(CHAT, model));
    assert_eq!(json!([reply["model"], reply["choices"][0]["message"]["content"]]), json!([model, model]));
}

/// One field of each model in `/status`.
fn each(server: &Server, field: &str) -> Value {
    server.get("/status").json()["models"].as_array().unwrap().iter().map(|model| model[field].clone()).collect()
}

#[test]
fn a_name_picks_its_model_on_every_route_and_an_unknown_one_is_404() {
    let scratch = Scratch::new();
    let server = Server::start(serve_heavy(&scratch, &["oak", "elm"]).flags("--context 512 --name oak --name big"));
    let listed = server.get("/v1/models").json();
    let listed = listed["data"].as_array().unwrap().iter().map(|model| json!([model["id"], model["context_length"]]));
    assert_eq!(Value::from_iter(listed), json!([["oak", 512], ["big", 512], ["elm", 512]]));
    assert_eq!(each(&server, "state"), json!(["loaded", "unloaded"]));

    for route in ROUTES {
        let answer = |model: &str| {
            let mut reply = server.ask(route, &request(route, model));
            (reply["model"].take(), ["oak", "elm"].map(|text| reply.to_string().contains(text)))
        };
        assert_eq!(answer("elm"), (json!("elm"), [false, true]));
        assert_eq!(answer("big"), (json!("big"), [true, false]));
        let refusal = server.post(route, &request(route, "ash"));
        assert_eq!(refusal.status, 404);
        assert!(refusal.text().contains("this server has oak, big, elm"));
    }
    assert_eq!(server.ask(CHAT, &body(CHAT, "?", json!({})))["model"], "oak");
    assert_eq!(server.ask("/detokenize", &json!({"model": "elm", "tokens": [261]}))["content"], "elm");
    assert_eq!(["elm", "ash"].map(|id| server.get(&format!("/v1/models/{id}")).status), [200, 404]);
    assert_eq!(["elm", "ash"].map(|id| server.get(&format!("/tokenizer_info/{id}")).status), [200, 404]);
    assert_eq!(each(&server, "loads"), json!([1, 1]));
}

#[test]
fn the_least_recently_used_model_makes_room() {
    let scratch = Scratch::new();
    let flags = "--context 512 --batch 16 --memory-limit 130MB";
    let server = Server::start(serve_heavy(&scratch, &["oak", "elm", "ash"]).flags(flags));
    for model in ["elm", "oak", "ash"] {
        ask(&server, model);
    }
    assert_eq!(each(&server, "state"), json!(["loaded", "unloaded", "loaded"]));
    // Counters keep what an unloaded model did.
    assert_eq!(server.engine("generated_tokens"), 6);
}

/// The bytes of memory that the server's process holds.
#[cfg(target_os = "linux")]
fn resident_bytes(server: &Server) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    kibibytes.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

#[test]
#[cfg(target_os = "linux")]
fn swapping_under_load_drops_no_request_and_gives_memory_back() {
    let scratch = Scratch::new();
    let names = ["oak", "elm", "ash"];
    let server = Server::start(serve_heavy(&scratch, &names).flags(ROOM_FOR_ONE));
    ask(&server, "oak");
    let before = resident_bytes(&server);

    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let work = |first: usize| {
            for turn in first..first + 8 {
                let model = names[turn % names.len()];
                let events = server.stream(CHAT, &request(CHAT, model));
                assert_eq!(joined(&events, "/choices/0/delta/content"), model);
            }
        };
        let workers = Vec::from_iter((0..6).map(|first| scope.spawn(move || work(first))));
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                let status = server.get("/status").json();
                let in_memory =
                    status["models"].as_array().unwrap().iter().filter(|model| model["state"] != "unloaded");
                assert!(in_memory.count() <= 1, "{status}");
                thread::sleep(std::time::Duration::from_millis(20));
            }
        });
        let outcomes = Vec::from_iter(workers.into_iter().map(|worker| worker.join()));
        is_done.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });

    ask(&server, "oak");
    let loads: u64 = each(&server, "loads").as_array().unwrap().iter().filter_map(Value::as_u64).sum();
    let after = resident_bytes(&server);
    println!("{loads} loads; resident bytes went from {before} to {after}");
    assert!(loads >= 8, "{loads}");
    assert!(after < before + HEAVY_BYTES / 4, "{before} bytes have become {after}");
}

#[test]
fn a_model_finishes_its_replies_before_it_goes_and_stays_if_nobody_waits_any_more() {
    let scratch = Scratch::new();
    let endless = scratch.file("script.gguf", script::model().to_bytes());
    let other = scratch.file("elm.gguf", script::saying("elm").to_bytes());
    // Each would fill the budget with its context.
    let server = Server::start(tensorweld("serve", endless).option("--also", other).flags("--memory-limit 200MB"));
    let mut running = server.open(CHAT, &body(CHAT, "L", json!({"draft": false})));

    let leaving = server.post_without_waiting(CHAT, &request(CHAT, "elm"));
    eventually(|| each(&server, "state") == json!(["draining", "unloaded"]));
    drop(leaving);
    eventually(|| each(&server, "state") == json!(["loaded", "unloaded"]));

    thread::scope(|scope| {
        let other = scope.spawn(|| server.ask(CHAT, &request(CHAT, "elm")));
        eventually(|| each(&server, "state")[0] == "draining");
        // It came later, so it waits although its model is in memory.
        let same = scope.spawn(|| server.ask(CHAT, &body(CHAT, "R", json!({}))));
        eventually(|| server.engine("waiting") == 2);
        assert!(running.nth(20).unwrap()["choices"][0]["finish_reason"].is_null());
        drop(running);
        let answers = [other, same].map(|client| client.join().unwrap()["choices"][0]["message"]["content"].take());
        assert_eq!(answers, ["elm", "It is sunny."]);
    });
    assert_eq!(each(&server, "loads"), json!([2, 1]));
}

#[test]
fn a_model_that_fails_to_load_leaves_the_others_and_is_tried_again() {
    let scratch = Scratch::new();
    let server = Server::start(serve_heavy(&scratch, &["oak", "elm"]).flags(ROOM_FOR_ONE));
    fs::rename(scratch.path("elm.gguf"), scratch.path("away")).unwrap();
    let refusal = server.post(CHAT, &request(CHAT, "elm"));
    assert_eq!((refusal.status, server.get("/health").status), (503, 200));
    assert!(refusal.text().contains("cannot load elm"));
    ask(&server, "oak");
    fs::rename(scratch.path("away"), scratch.path("elm.gguf")).unwrap();
    ask(&server, "elm");
}

#[test]
fn models_that_could_never_be_served_are_refused_at_the_start() {
    let scratch = Scratch::new();
    serve_heavy(&scratch, &["oak", "elm"]).flags("--port 0 --name elm").fails(&["two models are named elm"]);
    let light = || tensorweld("serve", scratch.file("light.gguf", script::model().to_bytes())).flags("--port 0");
    light().option("--also", scratch.path("elm.gguf")).flags("--memory-limit 20MB").fails(&["elm: ", "20"]);
    light().option("--also", scratch.path("absent.gguf")).fails(&["absent.gguf"]);
}
