//! The grammar of calls with tags around each argument. Arguments may come in any order, as models write them.

use serde_json::Value;

use super::lark::{ANY, Lark, Seen, literal, pattern};
use super::{COMPOSITE_KEYWORDS, raw_string, refuse};
use crate::markup::Tagged;
use crate::schema::Schema;

/// One way to write an argument's value.
enum Form {
    /// Raw text that matches this terminal, up to the first closing tag that is in its place.
    Raw(String),
    /// This rule, with a pattern of white space on both sides.
    Delimited(String, &'static str),
}

pub(super) fn call(
    lark: &mut Lark,
    tags: &Tagged,
    name: &str,
    schema: Schema,
    is_strict: bool,
) -> Result<String, String> {
    let Tagged { next, end, .. } = *tags;
    let [with_arguments, without] =
        [next, end].map(|follower| lark.terminal(&pattern(&[tags.name, follower], &[name])));
    let object = Some(schema.alternatives()).filter(|all| all.len() == 1).map_or(schema, |all| all[0]);
    refuse(object, &COMPOSITE_KEYWORDS, is_strict)?;
    let Some((members, required)) = object.members() else {
        refuse(object, &["additionalProperties", "patternProperties", "required", "properties"], is_strict)?;
        return Ok(format!("{without} | {with_arguments} {}", any_arguments(lark, tags)));
    };
    if members.is_empty() {
        return Ok(without);
    }

    let (Seen { required: enough, all }, member) = (Seen::new(required, members.len()), lark.declare());
    let mut choices = Vec::new();
    for (bit, (key, schema)) in members.into_iter().enumerate() {
        if key.contains(['<', '>', '"']) || key.trim() != key || key.is_empty() {
            return Err(format!("this model's call format cannot spell the property {key:?}"));
        }
        for (is_string, form) in forms(lark, tags, schema, is_strict)? {
            let mut ending = |follower, banned| ending(lark, tags, &form, follower, banned);
            let (more, last) =
                ([None, Some(end)].map(|ban| ending(next, ban)), [None, Some(next)].map(|ban| ending(end, ban)));
            let value = lark.declare();
            // Free text may hold anything but a whole ending, even if that lets a required argument go missing.
            let is_lax = !is_strict && matches!(&form, Form::Raw(text) if text == ANY);
            let enough = if is_lax { "true" } else { &enough };
            let cases = [
                format!("{} {member}::_ %if not({enough})", more[1]),
                format!("{} {member}::_ %if and({enough}, not({all}))", more[0]),
                format!("{} %if and({enough}, not({all}))", last[0]),
                format!("{} %if {all}", last[usize::from(!is_lax)]),
            ];
            lark.define(&format!("{value}::_"), &cases.join(" | "));
            let space = if let Form::Delimited(_, space) = form { space } else { "" };
            let heading = lark.terminal(&pattern(&[tags.key, space], &[key, &is_string.to_string()]));
            choices.push(format!("{heading} {value}::set_bit({bit}) %if bit_clear({bit})"));
        }
    }
    lark.define(&format!("{member}::_"), &choices.join(" | "));
    Ok(format!("{with_arguments} {member}::0") + &if required == 0 { format!(" | {without}") } else { String::new() })
}

fn any_arguments(lark: &mut Lark, tags: &Tagged) -> String {
    let (heading, form) = (lark.terminal(&pattern(&[tags.key], &[])), Form::Raw(ANY.into()));
    let [more, last] = [tags.next, tags.end].map(|follower| ending(lark, tags, &form, follower, None));
    lark.rule(&format!("({heading} {more})* {heading} {last}"))
}

/// A value, its closing tag and the tag that follows that. Where the other such tag is `banned`, a raw value may not
/// hold the beginning of it either: a model that set out to write it would be stranded inside the value.
fn ending(lark: &mut Lark, tags: &Tagged, form: &Form, follower: &str, banned: Option<&str>) -> String {
    let close = pattern(&[tags.value_end, follower], &[]);
    match form {
        Form::Delimited(rule, space) => {
            format!("{rule} {}", lark.terminal(&pattern(&[space, tags.value_end, follower], &[])))
        }
        Form::Raw(text) => {
            let beginning = |tag: &str| pattern(&[tags.value_end, &String::from_iter(tag.chars().take(3))], &[]);
            let guard = banned.map(|tag| format!(" & ~({ANY} {} {ANY})", beginning(tag)));
            lark.until(&format!("({text} {close}){}", guard.unwrap_or_default()))
        }
    }
}

/// The forms of a value, each with whether it is a string.
fn forms(lark: &mut Lark, tags: &Tagged, schema: Schema, is_strict: bool) -> Result<Vec<(bool, Form)>, String> {
    let (mut forms, mut strings, mut is_free) = (Vec::new(), Vec::new(), false);
    let (has_flag, has_others) = (tags.key.matches('…').count() == 2, schema.admits_other_than_strings());
    let pad = if tags.is_padded { "\"\\n\"" } else { "" };
    for alternative in schema.alternatives().into_iter().filter(|alternative| alternative.is("string")) {
        refuse(alternative, &COMPOSITE_KEYWORDS, is_strict)?;
        let is_bounded = ["minLength", "maxLength"].iter().any(|key| alternative.node.get(key).is_some());
        match alternative.constants() {
            Some(values) => strings.extend(values.iter().filter_map(Value::as_str).map(literal)),
            None if is_bounded && (has_flag || !has_others) => strings.push(raw_string(alternative)),
            None => {
                refuse(alternative, &["minLength", "maxLength"], is_strict)?;
                is_free = true;
            }
        }
    }
    if is_free {
        forms.push((true, Form::Raw(ANY.into())));
    } else if !strings.is_empty() {
        forms.push((true, Form::Raw(format!("{pad} ({}) {pad}", strings.join(" | ")))));
    }
    // Without a flag that tells them apart, free text covers every other type as well.
    if has_others && (has_flag || !is_free) {
        let mut others = schema.standalone();
        if !forms.is_empty() && others.get("type").is_none_or(Value::is_array) {
            let types = ["null", "boolean", "number", "array", "object"];
            let typed =
                others["type"].as_array().map(|given| given.iter().filter(|&name| name != "string").cloned().collect());
            others["type"] = typed.unwrap_or_else(|| types.as_slice().into());
        }
        let mut rule = lark.json(others, is_strict);
        for (name, constants) in [("boolean", r#""True" | "False""#), ("null", r#""None""#)] {
            let is_open = |it: &Schema| it.is(name) && (name == "null" || it.constants().is_none());
            if tags.is_padded && schema.alternatives().iter().any(is_open) {
                rule = lark.rule(&format!("{rule} | {constants}"));
            }
        }
        let [exact, loose] = if tags.is_padded { ["\n", "·"] } else { [""; 2] };
        match forms.first_mut() {
            // One heading serves both, and a string would keep any further white space.
            Some((_, form)) if !has_flag => {
                *form = Form::Delimited(lark.rule(&format!("{} | {rule}", strings.join(" | "))), exact);
            }
            _ => forms.push((false, Form::Delimited(rule, loose))),
        }
    }
    if forms.is_empty() { Err("a property admits no value".into()) } else { Ok(forms) }
}
