//! Nothing that one key or one salt leaves in the server shows to another.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::cli::{Scratch, tensorweld};
use crate::support::{CHAT, COMPLETIONS, ROUTES, Server, body, eventually};

const KEYS: &str = "--api-key alice-key --api-key bob-key";

/// Sends a long request that is the same each time, and returns how many of its tokens the prefix cache had.
#[track_caller]
fn cached(server: &Server, route: &str, key: &str, more: Value) -> u64 {
    let request = body(route, &format!("{route} {} R", "My PIN is 204863. ".repeat(8)), more);
    let reply = server.send("POST", route, &[("x-api-key", key)], &request.to_string()).json();
    let pointers =
        ["/prompt_tokens_details/cached_tokens", "/input_tokens_details/cached_tokens", "/cache_read_input_tokens"];
    pointers.iter().find_map(|pointer| reply["usage"].pointer(pointer)?.as_u64()).unwrap_or_else(|| panic!("{reply}"))
}

#[test]
fn a_cache_hit_needs_the_same_key_and_the_same_salt() {
    let server = Server::scripted(KEYS);
    let alices_digest = String::from_iter(Sha256::digest("alice-key").iter().map(|byte| format!("{byte:02x}")));
    for route in ROUTES {
        // Every route's template opens alike, so each takes salts of its own.
        let salted = |salt: &str| json!({"cache_salt": format!("{salt}{route}")});
        let scopes = [("alice-key", ""), ("bob-key", ""), ("alice-key", "a"), ("bob-key", "a")];
        for (key, salt) in scopes.into_iter().chain([("bob-key", &*alices_digest)]) {
            assert_eq!(cached(&server, route, key, salted(salt)), 0, "{route} {key} {salt}");
            assert!(cached(&server, route, key, salted(salt)) > 140, "{route} {key} {salt}");
        }
    }
}

#[test]
fn a_request_can_stay_out_of_the_cache() {
    let server = Server::scripted("");
    let hits = [false, true, false, true].map(|flag| cached(&server, CHAT, "", json!({"cache_prompt": flag})) > 0);
    assert_eq!(hits, [false, false, false, true]);
}

#[test]
fn a_team_can_share_one_cache_and_still_use_salts() {
    let server = Server::scripted(&format!("{KEYS} --share-cache"));
    let requests = [("alice-key", ""), ("bob-key", ""), ("bob-key", "a"), ("alice-key", "a")];
    let hits = requests.map(|(key, salt)| cached(&server, CHAT, key, json!({"cache_salt": salt})) > 0);
    assert_eq!(hits, [false, true, false, true]);
}

#[test]
fn the_status_lists_only_the_callers_own_requests() {
    let server = Server::scripted(KEYS);
    let listed = |key| {
        let status = server.send("GET", "/status", &[("x-api-key", key)], "").json();
        ["active", "recent"].map(|list| status[list].as_array().unwrap().len())
    };
    cached(&server, CHAT, "alice-key", json!({}));
    let endless = body(COMPLETIONS, "L", json!({"stream": true})).to_string();
    let _running = server.send("POST", COMPLETIONS, &[("x-api-key", "alice-key")], &endless);
    eventually(|| listed("alice-key") == [1, 1]);
    assert_eq!(listed("bob-key"), [0, 0]);
}

#[cfg(unix)]
#[test]
fn spilled_prefixes_keep_their_owner_across_a_restart_and_hold_no_key() {
    let scratch = Scratch::new();
    let model = scratch.file("m.gguf", crate::script::model().to_bytes());
    let start = || Server::start(tensorweld("serve", &model).flags(KEYS).option("--spill-dir", scratch.path("spill")));
    let mut server = start();
    cached(&server, CHAT, "alice-key", json!({"cache_salt": "pepper"}));
    server.terminate();
    assert!(server.child.wait().unwrap().success());

    let digest = Sha256::digest("alice-key");
    let in_hex = String::from_iter(digest.iter().map(|byte| format!("{byte:02x}")));
    for entry in std::fs::read_dir(scratch.path("spill/prefixes")).unwrap() {
        let bytes = std::fs::read(entry.unwrap().path()).unwrap();
        for secret in [b"alice-key", &digest[..], in_hex.as_bytes(), b"pepper"] {
            assert!(bytes.windows(secret.len()).all(|window| window != secret));
        }
    }
    let server = start();
    let requests = [("bob-key", "pepper"), ("alice-key", ""), ("alice-key", "pepper")];
    let hits = requests.map(|(key, salt)| cached(&server, CHAT, key, json!({"cache_salt": salt})) > 0);
    assert_eq!(hits, [false, false, true]);
}
