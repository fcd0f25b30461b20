//! Embeddings and reranking, over HTTP and from the command line.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::cli::{Scratch, fixture, read_rows, tensorweld};
use crate::support::{CHAT, Server, body};

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";
const FLOAT_MODE: &str = "--device cpu --activations f32 --kv-dtype f32";

fn expected() -> Value {
    serde_json::from_slice(&std::fs::read(fixture("../retrieval/expected.json")).unwrap()).unwrap()
}

/// The floats of a list of numbers, or of a text in base 64.
fn floats(row: &Value) -> Vec<f32> {
    let Some(text) = row.as_str() else { return serde_json::from_value(row.clone()).unwrap() };
    BASE64_STANDARD.decode(text).unwrap().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

fn assert_close(got: &Value, want: &Value) {
    let [got, want] = [got, want].map(floats);
    assert!(got.len() == want.len() && got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-4), "{got:?}\n{want:?}");
}

/// A server with an embedding model named `bert`, and a reranker named `xlm-reranker`.
fn server() -> Server {
    let invocation = tensorweld("serve", fixture("../retrieval/bert")).flags(FLOAT_MODE);
    Server::start(invocation.option("--also", fixture("../retrieval/xlm-reranker.gguf")))
}

#[test]
fn embeddings_come_as_floats_or_in_base_64_for_texts_or_ids() {
    let server = server();
    let expected = expected();
    let rows = &expected["rows"]["bert"];
    let ask = |more: Value| {
        let mut body = json!({"model": "bert", "input": expected["texts"], "truncate": true});
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        server.ask(EMBEDDINGS, &body)
    };
    let reply = ask(json!({}));
    let packed = ask(json!({"encoding_format": "base64", "truncate": null, "truncate_prompt_tokens": -1}));
    assert_eq!([&reply["object"], &reply["model"], &reply["data"][0]["object"]], ["list", "bert", "embedding"]);
    for index in 0..5 {
        assert_eq!(reply["data"][index]["index"], index);
        assert_close(&reply["data"][index]["embedding"], &rows[index]);
        assert_eq!(floats(&packed["data"][index]["embedding"]), floats(&reply["data"][index]["embedding"]));
    }

    let text = &expected["texts"][0];
    let ids = &server.ask("/tokenize", &json!({"model": "bert", "prompt": text}))["tokens"];
    for input in [text, ids, &json!([ids])] {
        let one = ask(json!({"input": input}));
        assert_eq!(one["data"], json!([reply["data"][0]]));
        assert_eq!(one["usage"], json!({"prompt_tokens": 8, "total_tokens": 8}));
    }
    assert!(server.logged("prompt=8").contains("end=answered"));

    let leading = &floats(&rows[0])[..4];
    let length = leading.iter().map(|x| x * x).sum::<f32>().sqrt();
    let shortened = ask(json!({"input": text, "dimensions": 4}));
    assert_close(&shortened["data"][0]["embedding"], &leading.iter().map(|x| x / length).collect());
}

#[test]
fn documents_are_ranked_best_first() {
    let expected = expected();
    let logits = Vec::from_iter(expected["rows"]["xlm-reranker"].as_array().unwrap().iter().map(|row| floats(row)[0]));
    let mut order = Vec::from_iter(0..logits.len());
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));

    let mut documents = expected["texts"].clone();
    documents[1] = json!({"text": documents[1]});
    let request = json!({
        "model": "xlm-reranker", "query": expected["query"], "documents": documents, "top_n": 3, "truncate": true,
        "return_documents": true,
    });
    let reply = server().ask(RERANK, &request);
    let results = reply["results"].as_array().unwrap();
    assert_eq!(results.len(), 3);
    for (result, &index) in results.iter().zip(&order) {
        assert_eq!([&result["index"], &result["document"]["text"]], [&json!(index), &expected["texts"][index]]);
        assert_close(&json!([result["relevance_score"]]), &json!([logits[index]]));
    }
}

#[test]
fn a_bad_request_names_its_field() {
    let server = server();
    let texts = &expected()["texts"];
    let cases = [
        (EMBEDDINGS, json!({"input": texts}), "input[4]: prompt is too long"),
        (EMBEDDINGS, json!({}), "input: this field is required"),
        (EMBEDDINGS, json!({"input": []}), "input: expected 1 to 2048"),
        (EMBEDDINGS, json!({"input": vec!["a"; 2049]}), "input: expected 1 to 2048"),
        (EMBEDDINGS, json!({"input": ["a", 1]}), "input[1]: expected a string"),
        (EMBEDDINGS, json!({"input": [[15, 19]]}), "check_embedding_ctx_length"),
        (EMBEDDINGS, json!({"input": "a", "dimensions": 17}), "dimensions: expected 1 to 16"),
        (EMBEDDINGS, json!({"input": "a", "encoding_format": "int8"}), "encoding_format"),
        (EMBEDDINGS, json!({"input": "a", "truncate_prompt_tokens": 73}), "1 to 72"),
        (EMBEDDINGS, json!({"input": "a", "prompt_name": "query"}), "no prompt named"),
        (EMBEDDINGS, json!({"input": "a", "model": "xlm-reranker"}), "cannot give embeddings"),
        (RERANK, json!({"query": "a", "documents": ["b"]}), "cannot rerank"),
        (RERANK, json!({"query": "a", "documents": texts, "model": "xlm-reranker"}), "documents["),
        (RERANK, json!({"query": "a", "documents": [{}]}), "documents[0].text"),
        (CHAT, body(CHAT, "a", json!({})), "cannot generate"),
    ];
    for (route, mut request, cause) in cases {
        request.as_object_mut().unwrap().entry("model").or_insert("bert".into());
        let answer = server.post(route, &request);
        assert_eq!(answer.status, 400, "{request}");
        let message = answer.json()["error"]["message"].to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn the_commands_embed_and_rerank_lines() {
    let expected = expected();
    let texts: Vec<String> = serde_json::from_value(expected["texts"].clone()).unwrap();
    let embed = || tensorweld("embed", fixture("../retrieval/bert.gguf")).flags(FLOAT_MODE);
    embed().stdin(texts.join("\n")).fails(&["input 4", "limit is 72"]);

    let scratch = Scratch::new();
    let lines = scratch.file("texts.txt", texts.join("\r\n"));
    embed().flags("--truncate").option("--file", &lines).option("--out", scratch.path("out.npy")).succeeds();
    for (index, row) in read_rows(&scratch.path("out.npy")).iter().enumerate() {
        assert_close(&json!(row), &expected["rows"]["bert"][index]);
    }
    let printed = embed().option("--", &texts[0]).succeeds().stdout;
    assert_close(&serde_json::from_str(&printed).unwrap(), &expected["rows"]["bert"][0]);

    let rerank = tensorweld("rerank", fixture("../retrieval/xlm-reranker.gguf")).flags(FLOAT_MODE);
    let report = rerank.option(expected["query"].as_str().unwrap(), &texts[1]).json();
    assert_close(&report["scores"], &expected["rows"]["xlm-reranker"][1]);
}
