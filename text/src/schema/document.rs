//! Turns the parts of one schema document into unions of shapes, following `$ref`, `allOf`, `anyOf` and `oneOf`.

use std::collections::BTreeMap;
use std::rc::Rc;

use percent_encoding::percent_decode_str;
use rustc_hash::FxHashMap;
use serde_json::{Map, Value};

use super::branch::{Kind, Kinds};
use super::budget::Budget;
use super::keywords::{KeywordReader, keys, typed};
use super::numbers::Numbers;
use super::pattern::{Pattern, PatternCache};
use super::shape::{MemberRules, Shape, Term};
use super::{Refusal, Strictness};

/// The maximum length of a chain of schemas that describe one value, through `$ref`, `allOf` and the like.
const MAX_INDIRECTIONS: usize = 64;
/// The maximum number of shapes in a union.
const MAX_ALTERNATIVES: usize = 2048;
/// The depth of nesting to which the branches of a `oneOf` are compared.
const MAX_COMPARED_DEPTH: usize = 3;

/// The values that match any of these shapes.
type Union<'a> = Rc<Vec<Shape<'a>>>;

/// A schema document that is being read, with what has been worked out about its parts.
pub(super) struct Document<'a, 'w> {
    root: &'a Value,
    pub strictness: Strictness,
    pub budget: &'w mut Budget,
    /// The schemas that have an `$anchor` or an `$id`, by the reference to each. One that is ambiguous has `None`.
    named: BTreeMap<String, Option<&'a Value>>,
    /// Whether there is an `$id` below the root, which changes what the references inside it mean.
    has_inner_base: bool,
    /// The union of each term so far, by the term's identity. It is `None` while the term is being read.
    unions: FxHashMap<(*const Value, bool), Option<Union<'a>>>,
    /// The number of terms that are being read.
    indirections: usize,
    patterns: PatternCache,
    /// The branches of each `oneOf` that has yet to be shown to be disjoint.
    unchecked: Vec<Vec<Vec<Shape<'a>>>>,
}

impl<'a, 'w> Document<'a, 'w> {
    pub fn new(root: &'a Value, strictness: Strictness, budget: &'w mut Budget) -> Self {
        let mut named = BTreeMap::new();
        let mut has_inner_base = false;
        let mut pending = vec![root];
        while let Some(value) = pending.pop() {
            let id = value["$id"].as_str();
            has_inner_base |= !std::ptr::eq(value, root) && id.is_some_and(|id| !id.starts_with('#'));
            let anchor = value["$anchor"].as_str().map(|anchor| format!("#{anchor}"));
            for name in anchor.into_iter().chain(id.map(str::to_owned)) {
                named.entry(name).and_modify(|known| *known = None).or_insert(Some(value));
            }
            pending.extend(value.as_array().into_iter().flatten());
            pending.extend(value.as_object().into_iter().flat_map(Map::values));
        }
        Self {
            root,
            strictness,
            budget,
            named,
            has_inner_base,
            unions: FxHashMap::default(),
            indirections: 0,
            patterns: PatternCache::default(),
            unchecked: Vec::new(),
        }
    }

    pub fn pattern(&mut self, source: &str) -> Result<Rc<Pattern>, Refusal> {
        self.patterns.get(source, self.budget)
    }

    /// Shapes whose union is the values that meet all of `terms`.
    pub fn all_of(&mut self, terms: &[Term<'a>]) -> Result<Vec<Shape<'a>>, Refusal> {
        terms.iter().try_fold(vec![Shape::any()], |shapes, &term| {
            let union = self.union(term)?;
            self.product(&shapes, &union)
        })
    }

    /// The intersection of two unions, as a union.
    fn product(&mut self, first: &[Shape<'a>], second: &[Shape<'a>]) -> Result<Vec<Shape<'a>>, Refusal> {
        let mut shapes = Vec::new();
        for shape in first {
            for other in second {
                self.budget.spend(shape.size() + other.size() + shape.intervals.len() * other.intervals.len())?;
                shapes.extend(shape.and(other));
            }
            if shapes.len() > MAX_ALTERNATIVES {
                return Err(format!("a value has more than {MAX_ALTERNATIVES} alternatives").into());
            }
        }
        Ok(shapes)
    }

    /// The values that one term admits.
    fn union(&mut self, term: Term<'a>) -> Result<Union<'a>, Refusal> {
        match self.unions.get(&term.identity()) {
            Some(Some(known)) => return Ok(known.clone()),
            Some(None) => return Err("it leads back to itself".into()),
            None if self.indirections == MAX_INDIRECTIONS => {
                return Err(
                    format!("one value is described through more than {MAX_INDIRECTIONS} schemas in a row").into()
                );
            }
            None => self.unions.insert(term.identity(), None),
        };
        self.indirections += 1;
        let shapes = match term {
            Term::Constant(value) => Ok(Shape::of_constants([value])),
            Term::Schema(Value::Object(schema)) => self.read(schema),
            Term::Schema(Value::Bool(false)) => Ok(Vec::new()),
            Term::Schema(Value::Bool(true)) => Ok(vec![Shape::any()]),
            Term::Schema(_) if matches!(self.strictness, Strictness::Forgiving | Strictness::Open) => {
                Ok(vec![Shape::any()])
            }
            Term::Schema(_) => Err(Refusal::malformed("a schema must be an object or a boolean")),
        };
        self.indirections -= 1;
        let union = Rc::new(shapes?);
        self.unions.insert(term.identity(), Some(union.clone()));
        Ok(union)
    }

    /// The values that all keywords of a schema admit.
    fn read(&mut self, schema: &'a Map<String, Value>) -> Result<Vec<Shape<'a>>, Refusal> {
        let mut shapes = vec![Shape::any()];
        // `oneOf` comes last, since its neighbours may be what keeps its branches apart.
        let others = schema.keys().filter(|keyword| *keyword != "oneOf");
        for keyword in others.chain(schema.keys().filter(|keyword| *keyword == "oneOf")) {
            match self.apply(&shapes, schema, keyword) {
                Ok(Some(narrowed)) => shapes = narrowed,
                Ok(None) => {}
                Err(cause) => self.strictness.relax(keyword, cause)?,
            }
        }
        Ok(shapes)
    }

    /// Narrows `shapes` by one keyword, if it asks for anything.
    fn apply(
        &mut self,
        shapes: &[Shape<'a>],
        schema: &'a Map<String, Value>,
        keyword: &str,
    ) -> Result<Option<Vec<Shape<'a>>>, Refusal> {
        let value = &schema[keyword];
        let list = || value.as_array().ok_or_else(Refusal::bad_value);
        let asked = match keyword {
            "$ref" => self.all_of(&[Term::Schema(self.resolve(value.as_str().ok_or_else(Refusal::bad_value)?)?)])?,
            "allOf" => self.all_of(&Vec::from_iter(list()?.iter().map(Term::Schema)))?,
            "anyOf" | "oneOf" => return self.any_of(shapes, list()?, keyword == "oneOf").map(Some),
            "const" => Shape::of_constants([value]),
            // Each number is an alternative that every digit is checked against.
            "enum" if list()?.iter().filter(|value| value.is_number()).count() > MAX_ALTERNATIVES => {
                return Err(format!("it has more than {MAX_ALTERNATIVES} numbers").into());
            }
            "enum" => Shape::of_constants(list()?),
            "not" => vec![complement(value)?],
            "dependentRequired" | "dependentSchemas" | "dependencies" => self.dependencies(value)?,
            _ => match self.keyword_reader().assertion(schema, keyword)? {
                Some(shape) => vec![shape],
                None => return Ok(None),
            },
        };
        self.product(shapes, &asked).map(Some)
    }

    fn keyword_reader(&mut self) -> KeywordReader<'_> {
        KeywordReader { strictness: self.strictness, budget: self.budget, patterns: &mut self.patterns }
    }

    /// The part of the document that a `$ref` names.
    fn resolve(&self, reference: &str) -> Result<&'a Value, Refusal> {
        let local = self.root["$id"].as_str().and_then(|id| reference.strip_prefix(id)).unwrap_or(reference);
        let fragment = local.strip_prefix('#').map(|fragment| percent_decode_str(fragment).decode_utf8_lossy());
        let target = match fragment {
            Some(_) if self.has_inner_base && self.strictness == Strictness::Strict => {
                return Err("it cannot be followed in a schema that has an `$id` below its root".into());
            }
            Some(pointer) if pointer.is_empty() || pointer.starts_with('/') => self.root.pointer(&pointer),
            Some(anchor) => self.named.get(&format!("#{anchor}")).copied().flatten(),
            None => self.named.get(reference).copied().flatten(),
        };
        let cause = format!("`{reference:.200}` names no part of the schema");
        target.ok_or_else(|| if local.starts_with('#') { Refusal::malformed(cause) } else { cause.into() })
    }

    /// Narrows `shapes` by an `anyOf` or, with `is_one`, a `oneOf`.
    fn any_of(&mut self, shapes: &[Shape<'a>], branches: &'a [Value], is_one: bool) -> Result<Vec<Shape<'a>>, Refusal> {
        // This is how an enum gives each of its values a title.
        if let Some(texts) = branches.iter().map(titled_text).collect::<Option<Vec<_>>>() {
            let constants = Shape::of_constants(texts);
            if constants.iter().any(|shape| shape.texts.as_ref().is_some_and(|texts| texts.len() == branches.len())) {
                return self.product(shapes, &constants);
            }
        }
        let mut unions = Vec::new();
        for branch in branches {
            let union = self.union(Term::Schema(branch))?;
            unions.push(self.product(shapes, &union)?);
        }
        let all = unions.concat();
        if is_one && self.strictness == Strictness::Strict {
            self.unchecked.push(unions);
        }
        Ok(all)
    }

    /// The shapes for `dependentRequired` or `dependentSchemas`: for each key, an object either lacks it or has all
    /// that depends on it.
    fn dependencies(&mut self, value: &'a Value) -> Result<Vec<Shape<'a>>, Refusal> {
        let mut shapes = vec![Shape::any()];
        for (key, dependent) in value.as_object().ok_or_else(Refusal::bad_value)? {
            let present = Shape { required: [key.as_str()].into(), ..Shape::of(Kind::Object) };
            let asked = match dependent {
                Value::Array(_) => vec![Shape { required: keys(dependent)?.into_iter().collect(), ..Shape::any() }],
                _ => self.all_of(&[Term::Schema(dependent)])?,
            };
            let absent =
                MemberRules { properties: Some([(key.as_str(), Term::nothing())].into()), ..Default::default() };
            let mut either = self.product(&[present], &asked)?;
            either.push(Shape { members: vec![absent.into()], ..Shape::any() });
            shapes = self.product(&shapes, &either)?;
        }
        Ok(shapes)
    }

    /// Checks that no value matches two branches of a `oneOf`, since that is compiled as an `anyOf`. This must wait
    /// until the whole document has been read, because a branch may refer to its own `oneOf`.
    pub fn check_disjoint(&mut self) -> Result<(), Refusal> {
        while let Some(branches) = self.unchecked.pop() {
            for (index, branch) in branches.iter().enumerate() {
                for (other_index, other) in branches[..index].iter().enumerate() {
                    let overlap = format!("a value may meet both branch {} and branch {}", other_index + 1, index + 1);
                    match self.product(branch, other).and_then(|both| self.has_no_value(&both, MAX_COMPARED_DEPTH)) {
                        Ok(true) => {}
                        Ok(false) => self.strictness.relax("oneOf", overlap.into())?,
                        Err(cause) => self.strictness.relax("oneOf", cause)?,
                    }
                }
            }
        }
        Ok(())
    }

    /// Whether the shapes are certain to be empty, as far as their types, bounds and required members show.
    fn has_no_value(&mut self, shapes: &[Shape<'a>], depth: usize) -> Result<bool, Refusal> {
        for shape in shapes {
            let mut kinds = shape.kinds;
            if kinds.has(Kind::Number) && Numbers::new(&shape.intervals, shape.multiple_of.as_ref()).is_none() {
                kinds = kinds.without(Kind::Number.into());
            }
            if kinds == Kinds::NONE {
                continue;
            }
            let members = shape.required.iter().map(|&key| shape.member_terms(Some(key), None));
            let needed: Vec<_> = match depth {
                1.. if kinds == Kind::Object.into() => members.collect(),
                1.. if kinds == Kind::Array.into() && shape.item_count.min > 0 => {
                    vec![shape.item_terms(0)]
                }
                _ => return Ok(false),
            };
            let mut lacks_a_part = false;
            for terms in needed {
                lacks_a_part =
                    lacks_a_part || self.all_of(&terms).and_then(|part| self.has_no_value(&part, depth - 1))?;
            }
            if !lacks_a_part {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The string that a schema names in `const`, if it says nothing else that could matter.
fn titled_text(schema: &Value) -> Option<&Value> {
    let is_harmless = |(keyword, value): (&String, &Value)| {
        matches!(keyword.as_str(), "const" | "title" | "description") || (keyword == "type" && value == "string")
    };
    schema.as_object()?.iter().all(is_harmless).then(|| &schema["const"]).filter(|text| text.is_string())
}

/// The values that a schema refuses, if it does no more than name types.
fn complement<'a>(schema: &Value) -> Result<Shape<'a>, Refusal> {
    let admitted = match schema {
        Value::Bool(flag) => Shape::of(if *flag { Kinds::ALL } else { Kinds::NONE }),
        Value::Object(keywords) if keywords.is_empty() => Shape::any(),
        Value::Object(keywords) if keywords.keys().all(|keyword| keyword == "type") => typed(&schema["type"])?,
        _ => return Err(Refusal::unsupported()),
    };
    if admitted.multiple_of.is_some() {
        Err(Refusal::unsupported())
    } else {
        Ok(Shape::of(Kinds::ALL.without(admitted.kinds)))
    }
}
