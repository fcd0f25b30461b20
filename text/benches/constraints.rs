//! Times guided decoding: compiling a schema, checking each token, and computing a token mask.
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
    let parser =
        |format: &JsonFormat| ReplyParser::plain(&tokenizer, ReplyRules { json: Some(format), ..Default::default() });
    let typical: Map<String, Value> =
        read_json(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/text/schemas.json"))?;

    println!("{:<34}{:>12}{:>14}{:>16}", "Schema", "Compile, ms", "A token, µs", "A mask, ms");
    let mut random = fastrand::Rng::with_seed(0);
    let logits = Vec::from_iter((0..1 << 18).map(|_| random.f32()));
    for (name, case) in &typical {
        let format = JsonFormat::new(case["schema"].clone());
        let tokens = tokenizer.encode(&case["value"].to_string())?;
        let compile = microseconds(|| parser(&format));
        let mut parsers = (0..5).map(|_| parser(&format)).collect::<Result<Vec<_>, _>>()?;
        let follow = microseconds(|| {
            let parser = parsers.last_mut().expect("there is one for each run");
            assert!(tokens.iter().all(|&token| parser.allows(token).unwrap_or(false) && parser.push(token).is_ok()));
            parsers.pop()
        });
        let mut masking = parser(&format)?;
        let mut slowest: f64 = 0.0;
        for &token in &tokens {
            slowest = slowest.max(microseconds(|| masking.mask_logits(&mut logits.clone())));
            masking.push(token)?;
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
        let refusal = parser(&format).err().map_or_else(String::new, |cause| format!("  strict: {cause}"));
        format.strict = false;
        println!("{name:<34}{:>12.2}{refusal}", microseconds(|| parser(&format)) / 1e3);
    }
    Ok(())
}
