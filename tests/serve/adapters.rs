//! LoRA adapters as model names.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::cli::{Scratch, fixture, tensorweld};
use crate::support::*;

const BASE: &str = "qwen35-safetensors";

fn adapter() -> PathBuf {
    fixture("../adapters/qwen35-safetensors.gguf")
}

#[test]
fn an_adapter_is_a_model_beside_its_base() {
    let scratch = Scratch::new();
    let pirate = scratch.file("pirate.gguf", fs::read(adapter()).unwrap());
    let server = Server::start(tensorweld("serve", fixture(BASE)).flags("--no-mmproj").option("--lora", &pirate));
    let listed = server.get("/v1/models").json();
    let listed = listed["data"].as_array().unwrap().iter().map(|model| json!([model["id"], model["parent"]]));
    assert_eq!(Value::from_iter(listed), json!([[BASE, null], ["pirate", BASE]]));

    let request = |model: Value| json!({"model": model, "prompt": "A tree", "max_tokens": 16, "temperature": 0});
    let served = |model: Value| {
        let reply = server.ask("/v1/completions", &request(model));
        json!([reply["model"], reply["choices"][0]["text"]])
    };
    let run = || tensorweld("run", fixture(BASE)).flags("--raw -n 16 --temperature 0").option("-p", "A tree");
    let [plain, adapted] = [run(), run().option("--lora", &pirate)].map(|run| run.json()["text"].clone());
    assert_ne!(plain, adapted);
    assert_eq!(served("pirate".into()), json!(["pirate", adapted]));
    assert_eq!(served(BASE.into()), json!([BASE, plain]));
    assert_eq!(served(Value::Null), json!([BASE, plain]));
    assert_eq!(server.post("/v1/completions", &request("pirat".into())).status, 404);
}

#[test]
fn an_adapter_may_not_have_the_name_of_its_base() {
    tensorweld("serve", fixture(BASE)).option("--lora", adapter()).fails(&["two models are named", BASE]);
}
