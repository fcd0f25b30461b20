//! Images on the three conversational routes.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::cli::{fixture, tensorweld};
use crate::support::*;

fn start() -> Server {
    Server::start(
        tensorweld("serve", fixture("bonsai2-tied.gguf"))
            .option("--mmproj", fixture("../images/bonsai2-tied.mmproj.gguf")),
    )
}

fn file(name: &str) -> Vec<u8> {
    fs::read(fixture("../images/files").join(name)).unwrap()
}

/// An image as a route spells it.
pub fn image(route: &str, bytes: &[u8]) -> Value {
    let data = BASE64_STANDARD.encode(bytes);
    let url = format!("data:image/png;base64,{data}");
    match route {
        CHAT => json!({"type": "image_url", "image_url": {"url": url, "detail": "auto"}}),
        RESPONSES => json!({"type": "input_image", "image_url": url}),
        _ => json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}),
    }
}

/// A request in which the user, or else a tool, sends these parts.
fn request(route: &str, parts: Value, is_result: bool) -> Value {
    let turn = match route {
        _ if !is_result => json!({"role": "user", "content": parts}),
        CHAT => json!({"role": "tool", "tool_call_id": "1", "content": parts}),
        RESPONSES => json!({"type": "function_call_output", "call_id": "1", "output": parts}),
        _ => json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": parts}]}),
    };
    let turns = if route == RESPONSES { "input" } else { "messages" };
    let limit = if route == RESPONSES { "max_output_tokens" } else { "max_tokens" };
    json!({turns: [turn], limit: 12, "temperature": 0})
}

/// The reply to an image between two texts.
fn reply(server: &Server, route: &str, name: &str, is_result: bool) -> String {
    let text = |text: &str| json!({"type": "text", "text": text});
    let parts = json!([text("Look at this, and not at <|image_pad|>:"), image(route, &file(name)), text("Well?")]);
    let answer = server.ask(route, &request(route, parts, is_result));
    let pointers = ["/choices/0/message/content", "/output/0/content/0/text", "/content/0/text"];
    pointers.iter().find_map(|pointer| answer.pointer(pointer)?.as_str()).unwrap().to_owned()
}

#[test]
fn every_route_sees_images_in_messages_and_in_results() {
    let server = start();
    for is_result in [false, true] {
        let replies = [CHAT, RESPONSES, MESSAGES].map(|route| reply(&server, route, "palette.png", is_result));
        assert!(replies.iter().all(|reply| *reply == replies[0]), "{replies:?}");
        assert_ne!(reply(&server, CHAT, "grey.png", is_result), replies[0]);
    }
    let asked = request(MESSAGES, json!([image(MESSAGES, &file("grey.png"))]), false);
    let usage = &server.ask(MESSAGES, &asked)["usage"];
    let read = ["input_tokens", "cache_read_input_tokens"].map(|key| usage[key].as_u64().unwrap_or(0));
    assert_eq!(server.ask("/v1/messages/count_tokens", &asked)["input_tokens"], read[0] + read[1]);
}

#[test]
fn the_cache_knows_an_image_by_its_pixels() {
    let server = start();
    let is_cached = |name| {
        let before = server.engine("cached_tokens");
        reply(&server, CHAT, name, false);
        server.engine("cached_tokens") > before
    };
    assert_eq!(["clear.webp", "clear.seen.png", "grey.png", "grey.png"].map(is_cached), [false, true, false, true]);
}

#[test]
fn addresses_and_broken_images_are_refused() {
    let server = start();
    let whole = file("palette.png");
    let address = format!("{}/health", server.url);
    for (route, part, cause) in [
        (
            CHAT,
            json!({"type": "image_url", "image_url": {"url": address}}),
            "image_url.url: this server fetches nothing",
        ),
        (RESPONSES, json!({"type": "input_image", "file_id": "file-1"}), "fetches nothing"),
        (MESSAGES, json!({"type": "image", "source": {"type": "url", "url": address}}), "fetches nothing"),
        (CHAT, json!({"type": "image_url", "image_url": "data:image/png;base64,!"}), "not valid base64"),
        (MESSAGES, image(MESSAGES, b"GIF89a"), "source.data: the image is not a PNG"),
        (RESPONSES, image(RESPONSES, &whole[..whole.len() - 30]), "image 1 of the prompt: the image is corrupt"),
    ] {
        let answer = server.post(route, &request(route, json!([part]), false));
        let status = answer.status;
        let text = answer.text();
        assert!(status == 400 && text.contains(cause), "{status}: {text}");
    }
    let misplaced = json!({"messages": [{"role": "system", "content": [image(CHAT, &whole)]}]});
    assert!(server.post(CHAT, &misplaced).text().contains("only a user's message or a tool's result"));
}
