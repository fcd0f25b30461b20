//! The grammar of Gemma's calls, whose values are like JSON's but for bare keys and raw strings.

use std::collections::HashMap;

use serde_json::Value;

use super::lark::{ANY, Lark, Seen, literal, pattern};
use super::{COMPOSITE_KEYWORDS, raw_string, refuse};
use crate::markup::{GEMMA_CLOSE, GEMMA_NAME, GEMMA_QUOTE};
use crate::schema::Schema;

/// References can nest a schema far deeper than its JSON text.
const DEEPEST: usize = 64;

pub(super) fn call(lark: &mut Lark, name: &str, schema: Schema, is_strict: bool) -> Result<String, String> {
    let [head, close] = [GEMMA_NAME, GEMMA_CLOSE].map(|tag| lark.terminal(&pattern(&[tag], &[name])));
    let mut writer = Writer { lark, is_strict, rules: HashMap::new(), depth: 0 };
    let objects = schema.alternatives().into_iter().map(|object| writer.members(object));
    Ok(format!("{head} ({}) {close}", objects.collect::<Result<Vec<_>, _>>()?.join(" | ")))
}

struct Writer<'l> {
    lark: &'l mut Lark,
    is_strict: bool,
    /// By the schema's text, which is what lets a schema refer to itself.
    rules: HashMap<String, String>,
    depth: usize,
}

impl Writer<'_> {
    fn value(&mut self, schema: Schema) -> Result<String, String> {
        let text = schema.node.to_string();
        if let Some(rule) = self.rules.get(&text) {
            return Ok(rule.clone());
        } else if self.depth == DEEPEST {
            return Err(format!("it nests more than {DEEPEST} deep"));
        }
        let (rule, mut choices) = (self.lark.declare(), Vec::new());
        self.rules.insert(text, rule.clone());
        self.depth += 1;
        for alternative in schema.alternatives() {
            choices.extend(self.choices(alternative)?);
        }
        self.depth -= 1;
        self.lark.define(&rule, &choices.join(" | "));
        if choices.is_empty() { Err("a property admits no value".into()) } else { Ok(rule) }
    }

    fn choices(&mut self, schema: Schema) -> Result<Vec<String>, String> {
        refuse(schema, &COMPOSITE_KEYWORDS, self.is_strict)?;
        if let Some(values) = schema.constants() {
            return Ok(values.iter().map(|value| literal(&spell(value))).collect());
        }
        let (mut choices, quote) = (Vec::new(), literal(GEMMA_QUOTE));
        if schema.is("string") {
            let text = format!("({} & ~({ANY} {quote} {ANY}))", raw_string(schema));
            choices.push(self.lark.until(&format!("{quote} {text} {quote}")));
        }
        if schema.is("number") {
            let mut number = schema.standalone();
            let is_whole = !number["type"].to_string().contains("number") && !number["type"].is_null();
            number["type"] = if is_whole { "integer" } else { "number" }.into();
            choices.push(self.lark.json(number, self.is_strict));
        }
        let constants = [("boolean", r#""true" | "false""#), ("null", r#""null" | "None""#)];
        choices.extend(constants.into_iter().filter(|(name, _)| schema.is(name)).map(|(_, words)| words.to_owned()));
        if schema.is("array") {
            choices.push(self.array(schema)?);
        }
        if schema.is("object") {
            choices.push(format!("\"{{\" {}", self.members(schema)?));
        }
        Ok(choices)
    }

    fn array(&mut self, schema: Schema) -> Result<String, String> {
        refuse(schema, &["prefixItems", "uniqueItems", "contains"], self.is_strict)?;
        let (item, comma) = (self.value(schema.at(&schema.node["items"]))?, self.comma());
        let (least, most) = (schema.node["minItems"].as_u64().unwrap_or(0), schema.node["maxItems"].as_u64());
        let further = most.map(|most| most.saturating_sub(1).to_string()).unwrap_or_default();
        let items = format!("{item} ({comma} {item}){{{},{further}}}", least.saturating_sub(1));
        Ok(match (least, most) {
            (_, Some(0)) => r#""[" "]""#.to_owned(),
            (0, _) => format!(r#""[" ({items})? "]""#),
            _ => format!(r#""[" {items} "]""#),
        })
    }

    /// What follows an object's opening brace.
    fn members(&mut self, schema: Schema) -> Result<String, String> {
        let comma = self.comma();
        let Some((members, required)) = schema.members() else {
            refuse(schema, &["patternProperties", "required", "properties"], self.is_strict)?;
            let key = self.lark.terminal(r#"/([^\s<:,{}\[\]][^:,{}\[\]\n]{0,63}|<\|"\|>[^<\n]{0,255}<\|"\|>): ?/"#);
            let member = format!("{key} {}", self.value(schema.at(&schema.node["additionalProperties"]))?);
            return Ok(format!(r#"({member} ({comma} {member})*)? "}}""#));
        };
        if members.is_empty() {
            return Ok(r#""}""#.to_owned());
        }
        let (seen, member, rest) = (Seen::new(required, members.len()), self.lark.declare(), self.lark.declare());
        let mut choices = Vec::new();
        for (bit, (key, schema)) in members.into_iter().enumerate() {
            let may_be_bare = !key.contains([':', ',', '}', ']', '"', '\'']) && key.trim() == key;
            let spellings = [spell(&key.into())].into_iter().chain(may_be_bare.then(|| key.to_owned()));
            let spellings = Vec::from_iter(spellings.map(|key| literal(&format!("{key}:")))).join(" | ");
            let key = self.lark.terminal(&format!("({spellings}) \" \"?"));
            choices.push(format!("{key} {} {rest}::set_bit({bit}) %if bit_clear({bit})", self.value(schema)?));
        }
        self.lark.define(&format!("{member}::_"), &choices.join(" | "));
        let ends = format!(r#"{comma} {member}::_ %if not({}) | "}}" %if {}"#, seen.all, seen.required);
        self.lark.define(&format!("{rest}::_"), &ends);
        Ok(self.lark.rule(&format!("{member}::0{}", if required == 0 { r#" | "}""# } else { "" })))
    }

    fn comma(&mut self) -> String {
        self.lark.terminal("/, ?/")
    }
}

fn spell(value: &Value) -> String {
    let joined = |items: Vec<String>| items.join(",");
    match value {
        Value::String(text) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
        Value::Array(items) => format!("[{}]", joined(items.iter().map(spell).collect())),
        Value::Object(members) => {
            format!("{{{}}}", joined(members.iter().map(|(key, value)| format!("{key}:{}", spell(value))).collect()))
        }
        scalar => scalar.to_string(),
    }
}
