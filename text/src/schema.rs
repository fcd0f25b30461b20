//! What a tool's JSON Schema says about its arguments, as far as formats other than JSON need to know.

use serde_json::{Map, Value, json};

/// Bounds the work on a schema whose references branch or loop.
const MOST_VISITS: usize = 256;

/// A part of a schema.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schema<'a> {
    root: &'a Value,
    pub node: &'a Value,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, node: root }
    }

    pub fn at(self, node: &'a Value) -> Self {
        Self { node, ..self }
    }

    /// The schemas of which a value must match one, with references and unions followed. One that cannot be followed
    /// admits anything.
    pub fn alternatives(self) -> Vec<Self> {
        let (mut pending, mut found) = (vec![self.node], Vec::new());
        for _ in 0..MOST_VISITS {
            let Some(node) = pending.pop() else { return found };
            let is_typed = ["type", "properties"].iter().any(|key| node.get(key).is_some());
            let union = ["anyOf", "oneOf"].iter().find_map(|key| node[key].as_array());
            match (node["$ref"].as_str(), union.or(node["allOf"].as_array().filter(|all| all.len() == 1))) {
                (Some(target), _) => {
                    pending.push(
                        target.strip_prefix('#').and_then(|path| self.root.pointer(path)).unwrap_or(&Value::Null),
                    );
                }
                (None, Some(members)) if !is_typed => pending.extend(members.iter().rev()),
                _ => found.push(self.at(node)),
            }
        }
        vec![self.at(&Value::Null)]
    }

    /// The schema of an object's member.
    pub fn property(self, key: &str) -> Self {
        let alternatives = self.alternatives();
        let declared = alternatives.iter().find_map(|object| object.node["properties"].get(key));
        self.at(declared.unwrap_or(&self.node["additionalProperties"]))
    }

    /// The values that this alternative lists, if it does.
    pub fn constants(self) -> Option<&'a [Value]> {
        self.node.get("const").map(std::slice::from_ref).or_else(|| self.node["enum"].as_array().map(Vec::as_slice))
    }

    /// Whether this alternative admits values of a type. Integers count as `number`.
    pub fn is(self, name: &str) -> bool {
        let is_it = |given: &Value| given == name || (given == "integer" && name == "number");
        match (&self.node["type"], self.constants()) {
            (_, Some(values)) => values.iter().any(|value| type_name(value) == name),
            (Value::Array(names), _) => names.iter().any(is_it),
            (Value::Null, _) => self.node.get("properties").is_none() || name == "object",
            (given, _) => is_it(given),
        }
    }

    /// Whether any alternative does.
    pub fn admits(self, name: &str) -> bool {
        self.alternatives().iter().any(|alternative| alternative.is(name))
    }

    pub fn admits_other_than_strings(self) -> bool {
        ["null", "boolean", "number", "array", "object"].iter().any(|name| self.admits(name))
    }

    /// The members of an object that can have no others, required ones first, and how many are required. A model that
    /// is shown a list of properties is held to it, unless the schema asks for more.
    pub fn members(self) -> Option<(Vec<(&'a str, Self)>, usize)> {
        let is_closed = match self.node.get("additionalProperties") {
            Some(extra) => extra == false,
            None => self.node.get("properties").is_some() && self.node.get("patternProperties").is_none(),
        };
        let required: Vec<&str> =
            self.node["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let properties = self.node["properties"].as_object().into_iter().flatten();
        let mut members: Vec<_> = properties.map(|(key, node)| (key.as_str(), self.at(node))).collect();
        // A grammar keeps track of members in 64 bits.
        if !is_closed || members.len() > 64 {
            return None;
        }
        members.sort_by_key(|(key, _)| !required.contains(key));
        let count = members.iter().filter(|(key, _)| required.contains(key)).count();
        required.iter().all(|key| self.node["properties"].get(key).is_some()).then_some((members, count))
    }

    /// This part as a schema of its own, with the definitions that it may refer to.
    pub fn standalone(self) -> Value {
        let mut schema = match self.node {
            Value::Object(fields) => fields.clone(),
            Value::Bool(false) => return json!({"enum": []}),
            _ => Map::new(),
        };
        if self.node.to_string().contains("\"$ref\"") {
            schema.extend(
                ["$defs", "definitions"].iter().filter_map(|&key| Some((key.into(), self.root.get(key)?.clone()))),
            );
        }
        schema.into()
    }
}

pub(crate) fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
