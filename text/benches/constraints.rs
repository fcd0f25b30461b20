//! Times the compiling of schemas, and the work that a constraint adds to each token.
//!
//! `cargo bench -p tensorweld-text -- MODEL` uses the tokenizer of MODEL, the absolute path of a GGUF file or a folder.

use std::path::Path;
use std::time::Instant;

use serde_json::{Map, Value, json};
use tensorweld_formats::{Checkpoint, read_json};
use tensorweld_text::{Chat, ChatTemplate, JsonFormat, Message, ReplyParser, ReplyRules, Tokenizer, Tool};

/// The median time of `job`, in microseconds.
fn microseconds<T>(mut job: impl FnMut() -> T) -> f64 {
    let mut times = [0.0; 5].map(|_| {
        let start = Instant::now();
        std::hint::black_box(job());
        start.elapsed().as_secs_f64() * 1e6
    });
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// Schemas that are large, or made to explode.
fn hard_schemas() -> [(&'static str, Value); 8] {
    let link = |index: usize| json!({"properties": {"a": {"$ref": format!("#/$defs/{}", (index + 1) % 1840)}}});
    let numbered = |count: usize, schema: &dyn Fn(usize) -> Value| {
        Map::from_iter((0..count).map(|index| (index.to_string(), schema(index))))
    };
    let exploding = |index: usize| json!({"pattern": format!("a.{{{}}}{index}", 20 + index % 9)});
    let tagged =
        |index: usize| json!({"type": "object", "properties": {"kind": {"const": index}}, "required": ["kind"]});
    [
        ("1,840 chained references", json!({"$ref": "#/$defs/0", "$defs": numbered(1840, &link)})),
        ("25,000 times `a?`", json!({"pattern": "a?".repeat(25_000)})),
        ("4,000 times `a?`", json!({"pattern": format!("^{}$", "a?".repeat(4000))})),
        ("800 `patternProperties`", json!({"patternProperties": numbered(800, &|_| json!({}))})),
        ("800 patterns that explode", json!({"properties": numbered(800, &exploding)})),
        ("`^\\p{L}{1,2000}$`", json!({"pattern": r"^\p{L}{1,2000}$"})),
        ("an `enum` of 20,000", json!({"enum": Vec::from_iter((0..20_000).map(|index| format!("v{index}")))})),
        ("a `oneOf` of 100 tagged objects", json!({"oneOf": Vec::from_iter((0..100).map(tagged))})),
    ]
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).ok_or("name a model")?;
    let tokenizer = Tokenizer::open(&Checkpoint::open(Path::new(&model))?)?;
    let reader =
        |format: &JsonFormat| ReplyParser::plain(&tokenizer, ReplyRules { json: Some(format), ..Default::default() });
    let typical: Map<String, Value> =
        read_json(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/text/schemas.json"))?;

    println!("{:<34}{:>12}{:>14}{:>16}", "Schema", "Compile, ms", "A token, µs", "Steering, ms");
    let mut random = fastrand::Rng::with_seed(0);
    let logits = Vec::from_iter((0..1 << 18).map(|_| random.f32()));
    for (name, case) in &typical {
        let format = JsonFormat::new(case["schema"].clone());
        let tokens = tokenizer.encode(&case["value"].to_string())?;
        let compile = microseconds(|| reader(&format));
        let mut readers = (0..5).map(|_| reader(&format)).collect::<Result<Vec<_>, _>>()?;
        let follow = microseconds(|| {
            let reader = readers.last_mut().expect("there is one for each run");
            assert!(tokens.iter().all(|&token| reader.allows(token).is_ok_and(|it| it) && reader.push(token).is_ok()));
            readers.pop()
        });
        let mut steered = reader(&format)?;
        let mut slowest: f64 = 0.0;
        for &token in &tokens {
            slowest = slowest.max(microseconds(|| steered.steer(&mut logits.clone())));
            steered.push(token)?;
        }
        println!("{name:<34}{:>12.2}{:>14.1}{:>16.1}", compile / 1e3, follow / tokens.len() as f64, slowest / 1e3);
    }

    let mut chat = Chat::new([Message::user("?")]);
    for (index, case) in typical.values().cycle().take(128).enumerate() {
        chat.tools
            .push(Tool::from_json(json!({"name": format!("f{index}"), "parameters": case["schema"], "strict": true}))?);
    }
    let prompt = ChatTemplate::new("{{ messages }}")?.prompt(&chat, &tokenizer)?;
    ReplyParser::chat(&tokenizer, &chat, &prompt, ReplyRules::default())?;
    let compile = microseconds(|| ReplyParser::chat(&tokenizer, &chat, &prompt, ReplyRules::default()));
    println!("{:<34}{:>12.2}", "128 of those, as tools", compile / 1e3);

    for (name, schema) in hard_schemas() {
        let mut format = JsonFormat::new(schema);
        let refusal = reader(&format).err().map_or_else(String::new, |why| format!("  strict: {why}"));
        format.strict = false;
        println!("{name:<34}{:>12.2}{refusal}", microseconds(|| reader(&format)) / 1e3);
    }
    Ok(())
}
