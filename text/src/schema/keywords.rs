//! The assertion keywords of a schema: those that constrain the value itself, and refer to no other schema of that same
//! value.

use std::rc::Rc;

use bigdecimal::{BigDecimal, One, Signed};
use serde_json::{Map, Value};

use super::branch::{Kind, Kinds};
use super::budget::Budget;
use super::count::Count;
use super::formats::{max_length_of, pattern_of};
use super::numbers::{Bound, Interval, decimal};
use super::pattern::PatternCache;
use super::shape::{ItemRules, MemberRules, Shape, Term};
use super::{Refusal, Strictness};

type Schema = Map<String, Value>;

/// Reads single keywords of a schema document.
pub(super) struct KeywordReader<'d> {
    pub strictness: Strictness,
    pub budget: &'d mut Budget,
    pub patterns: &'d mut PatternCache,
}

impl KeywordReader<'_> {
    /// What `keyword` asks for, or `None` if it asks for nothing here, as annotations and unknown keywords do.
    pub fn assertion<'a>(&mut self, schema: &'a Schema, keyword: &str) -> Result<Option<Shape<'a>>, Refusal> {
        let value = &schema[keyword];
        let mut shape = Shape::any();
        match keyword {
            "type" => {
                shape = typed(value)?;
                // This is OpenAPI's way to admit null. A validator of JSON Schema would refuse the result.
                if self.strictness != Strictness::Strict && schema.get("nullable") == Some(&Value::Bool(true)) {
                    shape.kinds = shape.kinds.with(Kind::Null);
                }
            }
            "minimum" | "exclusiveMinimum" => {
                shape.intervals = vec![Interval { low: bound(schema, keyword, "exclusiveMinimum")?, high: None }];
            }
            "maximum" | "exclusiveMaximum" => {
                shape.intervals = vec![Interval { low: None, high: bound(schema, keyword, "exclusiveMaximum")? }];
            }
            "multipleOf" => {
                shape.multiple_of =
                    Some(value.as_number().map(decimal).filter(Signed::is_positive).ok_or_else(Refusal::bad_value)?)
            }
            "minLength" | "maxLength" => shape.length = count(keyword, value)?,
            "minItems" | "maxItems" => shape.item_count = count(keyword, value)?,
            "minProperties" | "maxProperties" => shape.member_count = count(keyword, value)?,
            "pattern" => {
                let source = value.as_str().ok_or_else(Refusal::bad_value)?;
                shape.patterns.push(self.patterns.get(source, self.budget)?);
            }
            "format" => {
                let format = value.as_str().unwrap_or_default();
                let Some(pattern) = pattern_of(format) else { return Ok(None) };
                shape.patterns.push(self.patterns.get(&pattern, self.budget)?);
                shape.length.max = max_length_of(format);
            }
            "prefixItems" | "items" if is_first_of(schema, keyword, &["prefixItems", "items"]) => {
                shape.items.push(Rc::new(item_rules(schema)?));
            }
            "properties" | "patternProperties" | "additionalProperties" => {
                if is_first_of(schema, keyword, &["properties", "patternProperties", "additionalProperties"]) {
                    shape.members.push(Rc::new(self.member_rules(schema)?));
                }
            }
            "required" => shape.required = keys(value)?.into_iter().collect(),
            "propertyNames" => shape.keys.push(Term::Schema(value)),
            // pydantic reads this member to choose a branch, even where the branch has a default for it.
            "discriminator" => shape.required.extend(value["propertyName"].as_str()),
            "uniqueItems" if *value != false => return Err(Refusal::unsupported()),
            "unevaluatedItems" | "unevaluatedProperties" if *value != true => return Err(Refusal::unsupported()),
            "if" if schema.contains_key("then") || schema.contains_key("else") => return Err(Refusal::unsupported()),
            "contains" | "$dynamicRef" | "$recursiveRef" => return Err(Refusal::unsupported()),
            _ => return Ok(None),
        }
        Ok(Some(shape))
    }

    fn member_rules<'a>(&mut self, schema: &'a Schema) -> Result<MemberRules<'a>, Refusal> {
        let entries = |keyword: &str| {
            schema.get(keyword).map(|value| value.as_object().ok_or_else(Refusal::bad_value)).transpose()
        };
        let term = |(key, value): (&'a String, &'a Value)| (key.as_str(), Term::Schema(value));
        let additional = schema.get("additionalProperties");
        let mut rules = MemberRules {
            properties: entries("properties")?.map(|properties| properties.iter().map(term).collect()),
            patterns: Vec::new(),
            additional: additional.map(Term::Schema),
        };
        self.budget.spend(rules.properties.as_ref().map_or(0, |properties| properties.len()))?;
        if self.strictness == Strictness::Open && additional.is_some_and(|additional| *additional == false) {
            rules.additional = None;
            rules.properties.get_or_insert_default();
        }
        for (source, value) in entries("patternProperties")?.into_iter().flatten() {
            match self.patterns.get(source, self.budget) {
                Ok(pattern) => rules.patterns.push((pattern, Term::Schema(value))),
                Err(cause) => {
                    self.strictness.relax("patternProperties", cause)?;
                    // The keys that it covered would count as additional.
                    rules.additional = Some(Term::Schema(&Value::Bool(true)));
                }
            }
        }
        Ok(rules)
    }
}

/// Whether `keyword` is the first of its `group` that the schema has. Keywords that depend on each other are read
/// together, at that point.
fn is_first_of(schema: &Schema, keyword: &str, group: &[&str]) -> bool {
    group.iter().find(|&&member| schema.contains_key(member)) == Some(&keyword)
}

/// The shape of a `type`, which is a name or a list of names.
pub(super) fn typed<'a>(names: &Value) -> Result<Shape<'a>, Refusal> {
    let names = names.as_array().map_or(std::slice::from_ref(names), Vec::as_slice);
    let mut kinds = Vec::new();
    for name in names {
        kinds.extend_from_slice(match name.as_str() {
            Some("null") => &[Kind::Null],
            Some("boolean") => &[Kind::True, Kind::False],
            Some("number" | "integer") => &[Kind::Number],
            Some("string") => &[Kind::String],
            Some("array") => &[Kind::Array],
            Some("object") => &[Kind::Object],
            _ => return Err(Refusal::malformed(format!("{:.64} is no type", name.to_string()))),
        });
    }
    let is_named = |wanted: &str| names.iter().any(|name| name == wanted);
    let multiple_of = (is_named("integer") && !is_named("number")).then(BigDecimal::one);
    Ok(Shape { multiple_of, ..Shape::of(Kinds::from_iter(kinds)) })
}

/// The bound that `keyword` gives. In draft 4, the `exclusive` keyword is a flag on the plain one.
fn bound(schema: &Schema, keyword: &str, exclusive: &str) -> Result<Option<Bound>, Refusal> {
    let is_exclusive = keyword == exclusive || schema.get(exclusive) == Some(&Value::Bool(true));
    match &schema[keyword] {
        Value::Number(number) => Ok(Some(Bound { value: decimal(number), is_exclusive })),
        Value::Bool(_) if keyword == exclusive => Ok(None),
        _ => Err(Refusal::bad_value()),
    }
}

/// The bounds that a keyword such as `minLength` or `maxItems` gives.
fn count(keyword: &str, value: &Value) -> Result<Count, Refusal> {
    let limit =
        value.as_f64().filter(|limit| *limit >= 0.0 && limit.fract() == 0.0).ok_or_else(Refusal::bad_value)? as usize;
    Ok(if keyword.starts_with("min") { Count { min: limit, ..Count::ANY } } else { Count { max: limit, ..Count::ANY } })
}

/// The strings of a list, such as that of `required`.
pub(super) fn keys(list: &Value) -> Result<Vec<&str>, Refusal> {
    let keys = list.as_array().and_then(|keys| keys.iter().map(Value::as_str).collect());
    keys.ok_or_else(Refusal::bad_value)
}

/// Reads `prefixItems` and `items`. Before draft 2020-12, a tuple's items were listed in `items`, and the rest were
/// described by `additionalItems`.
fn item_rules(schema: &Schema) -> Result<ItemRules<'_>, Refusal> {
    let (prefix, rest) = match (schema.get("prefixItems"), schema.get("items")) {
        (None, Some(Value::Array(prefix))) => (&prefix[..], schema.get("additionalItems")),
        (None, rest) => (&[][..], rest),
        (Some(prefix), rest) => (&prefix.as_array().ok_or_else(Refusal::bad_value)?[..], rest),
    };
    Ok(ItemRules { prefix: prefix.iter().map(Term::Schema).collect(), rest: rest.map(Term::Schema) })
}
