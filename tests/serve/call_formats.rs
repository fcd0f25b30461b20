//! A call in each model's format makes the round trip through the three chat APIs: it reaches the client as a call, and
//! comes back to the model, with its result, in that format.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::cli::{Scratch, tensorweld};
use crate::script;
use crate::support::{CHAT, MESSAGES, RESPONSES, Server, body};

/// The call `weather(city="Oslo")` in each format.
const CALLS: [&str; 17] = [
    " to=functions.weather<|channel|>commentary json<|message|>{\"city\": \"Oslo\"}",
    "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>",
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>",
    "<|tool_call>call:weather{city:<|\"|>Oslo<|\"|>}<tool_call|>",
    "[TOOL_CALLS]weather[ARGS]{\"city\": \"Oslo\"}",
    "[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{\"city\": \"Oslo\"}",
    "[TOOL_CALLS][{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}, \"id\": \"a1B2c3D4e\"}]",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{\"city\": \"Oslo\"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{\"city\": \"Oslo\"}\n```\
     <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"weather\">\n<｜DSML｜parameter name=\"city\" string=\"true\">Oslo\
     </｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"weather\">\n<｜DSML｜parameter name=\"city\" string=\"true\">Oslo\
     </｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{\"city\": \"Oslo\"}\
     <|tool_call_end|><|tool_calls_section_end|>",
    "<minimax:tool_call>\n<invoke name=\"weather\">\n<parameter name=\"city\">Oslo</parameter>\n</invoke>\n</minimax:tool_call>",
    "<|tool_call|>[{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}]",
    "<|tool_call_start|>[weather(city=\"Oslo\")]<|tool_call_end|>",
    "{\"name\": \"weather\", \"parameters\": {\"city\": \"Oslo\"}}",
];
/// The id in the calls of Mistral's formats. The server gives a call another.
const SHORT_ID: &str = "a1B2c3D4e";
const RESULT: &str = "It is sunny.";

/// A template that writes calls as `call` is written.
fn template_for(call: &str) -> String {
    if call.contains("<|channel|>") {
        return include_str!("../fixtures/text/harmony.jinja").into();
    }
    let written = call
        .replace("functions.weather:0", "{{ call.id }}")
        .replace(SHORT_ID, "{{ call.id if call.id|length == 9 else raise_exception('Nine characters.') }}")
        .replace("weather", "{{ call.function.name }}")
        .replace("{city", "{{ '{' }}city")
        .replace("city", "{{ call.function.arguments|first }}")
        .replace("Oslo", "{{ call.function.arguments.values()|first }}");
    [
        "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}",
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls %}{{ '\n' }}",
        &written,
        "{% endfor %}{{ '\n' }}{% endfor %}",
    ]
    .concat()
}

fn serve(template: &str, reply: &str, scratch: &Scratch) -> Server {
    let model = script::saying(reply).set("tokenizer.chat_template", template);
    Server::start(
        tensorweld("serve", scratch.file("model.gguf", model.to_bytes())).flags("--context 8192 --effort low"),
    )
}

/// A request to `route` that asks about the weather, and offers a tool for it.
fn question(route: &str) -> Value {
    let city = json!({"type": "string", "description": "Where."});
    let schema = json!({"type": "object", "properties": {"city": city}, "required": ["city"]});
    let function = json!({"name": "weather", "description": "Looks out.", "parameters": schema});
    let tool = match route {
        CHAT => json!({"type": "function", "function": function}),
        RESPONSES => json!({"type": "function", "name": "weather", "description": "Looks out.", "parameters": schema}),
        _ => json!({"name": "weather", "description": "Looks out.", "input_schema": schema}),
    };
    body(route, "?", json!({"tools": [tool], "temperature": 0}))
}

/// Asks the question and checks the call. It returns the request that sends the reply back with the call's result.
fn follow_up(server: &Server, route: &str) -> Value {
    let mut request = question(route);
    let reply = server.ask(route, &request);
    let user = json!({"role": "user", "content": "?"});
    let parsed = |json: &Value| serde_json::from_str::<Value>(json.as_str().unwrap_or("null")).unwrap();
    let call = match route {
        CHAT => {
            let message = &reply["choices"][0]["message"];
            let call = &message["tool_calls"][0];
            request["messages"] =
                json!([user, message, {"role": "tool", "tool_call_id": call["id"], "content": RESULT}]);
            json!([call["function"]["name"], parsed(&call["function"]["arguments"])])
        }
        RESPONSES => {
            let output = reply["output"].as_array().unwrap();
            let call = output.last().unwrap();
            let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": RESULT});
            request["input"] = [&[user], &output[..], &[result]].concat().into();
            json!([call["name"], parsed(&call["arguments"])])
        }
        _ => {
            let call = reply["content"].as_array().unwrap().last().unwrap();
            let result = json!({"type": "tool_result", "tool_use_id": call["id"], "content": RESULT});
            let message = json!({"role": "assistant", "content": reply["content"]});
            request["messages"] = json!([user, message, {"role": "user", "content": [result]}]);
            json!([call["name"], call["input"]])
        }
    };
    assert_eq!(call, json!(["weather", {"city": "Oslo"}]), "{route}: {reply}");
    request
}

fn render(server: &Server, request: &Value) -> Value {
    server.ask(&format!("{CHAT}/render"), request)
}

/// Whether `prompt` has the call, whatever its id, its quotes and its white space, and then the result.
fn has_call_and_result(prompt: &str, call: &str) -> bool {
    let plain = |text: &str| text.replace(char::is_whitespace, "").replace('\'', "\"");
    let prompt = plain(prompt);
    let pieces = call.split(SHORT_ID).chain([RESULT]).map(plain);
    pieces.into_iter().try_fold(&prompt[..], |rest, piece| Some(rest.split_once(&piece)?.1)).is_some()
}

/// Makes the round trip through each API, with a model whose reply is `lead` and then `call`.
fn assert_round_trips(template: &str, lead: &str, call: &str) {
    let scratch = Scratch::new();
    let server = serve(template, &[lead, call].concat(), &scratch);
    let rendered = render(&server, &follow_up(&server, CHAT));
    assert!(has_call_and_result(rendered["prompt"].as_str().unwrap(), call), "{}", rendered["prompt"]);
    // The other APIs do not show their prompts. With a token for each byte, an equal length says nearly as much.
    let length = rendered["tokens"].as_array().unwrap().len() as u64;
    for route in [RESPONSES, MESSAGES] {
        let usage = server.ask(route, &follow_up(&server, route))["usage"].take();
        let counts = ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
        assert_eq!(counts.iter().filter_map(|key| usage[key].as_u64()).sum::<u64>(), length, "{route}: {call}");
    }
}

/// The reasoning that a model writes in front of this call, after this prompt.
fn reasoning_before(call: &str, prompt: &str) -> &'static str {
    match prompt.trim_end() {
        _ if call.contains("<|channel|>") => "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        opened if opened.ends_with("<think>") => "Hm.</think>",
        _ => "",
    }
}

#[test]
fn a_call_in_each_format_makes_the_round_trip() {
    for call in CALLS {
        assert_round_trips(&template_for(call), reasoning_before(call, ""), call);
    }
}

#[test]
#[ignore = "needs a folder of publishers' templates, in TENSORWELD_TEMPLATES"]
fn a_call_makes_the_round_trip_under_each_published_template() {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/templates");
    let folder = std::env::var_os("TENSORWELD_TEMPLATES").map_or_else(beside, PathBuf::from);
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|extension| extension == "jinja")));
    assert!(!paths.is_empty(), "{} has no templates", folder.display());
    for path in paths {
        println!("{}", path.display());
        let template = std::fs::read_to_string(&path).unwrap();
        let scratch = Scratch::new();
        let server = serve(&template, "Hello.", &scratch);
        let prompt = |request: &Value| render(&server, request)["prompt"].as_str().unwrap().to_owned();
        let mut request = question(CHAT);
        let first = prompt(&request);

        // The model is taken to write a call as its template does.
        let function = json!({"name": "weather", "arguments": r#"{"city": "Oslo"}"#});
        request["messages"].as_array_mut().unwrap().extend([
            json!({"role": "assistant", "tool_calls": [{"id": SHORT_ID, "type": "function", "function": function}]}),
            json!({"role": "tool", "tool_call_id": SHORT_ID, "content": RESULT}),
        ]);
        let later = prompt(&request);
        let call = CALLS.into_iter().find(|call| has_call_and_result(&later, call)).expect(&later);
        assert_round_trips(&template, reasoning_before(call, &first), call);
    }
}
