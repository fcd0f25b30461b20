//! What a schema asks of a value, once its unions have been multiplied out. The schemas of items and members are only
//! pointed to, so that a schema may refer to itself.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bigdecimal::BigDecimal;
use serde_json::Value;

use super::branch::{Kind, Kinds};
use super::count::Count;
use super::numbers::{Interval, common_multiple, decimal};
use super::pattern::Pattern;

/// A part of a schema's document that describes a value.
#[derive(Clone, Copy, Debug)]
pub(super) enum Term<'a> {
    Schema(&'a Value),
    /// Exactly this value, from within a `const` or an `enum`.
    Constant(&'a Value),
}

impl Term<'_> {
    /// The term that admits no value.
    pub fn nothing() -> Self {
        static FALSE: Value = Value::Bool(false);
        Self::Schema(&FALSE)
    }

    /// A key that tells terms apart by their address in the document.
    pub fn identity(self) -> (*const Value, bool) {
        match self {
            Self::Schema(value) => (value, false),
            Self::Constant(value) => (value, true),
        }
    }
}

/// What one schema says about an array's items.
#[derive(Debug)]
pub(super) struct ItemRules<'a> {
    pub prefix: Vec<Term<'a>>,
    pub rest: Option<Term<'a>>,
}

/// What one schema says about an object's members.
#[derive(Debug, Default)]
pub(super) struct MemberRules<'a> {
    pub properties: Option<BTreeMap<&'a str, Term<'a>>>,
    pub patterns: Vec<(Rc<Pattern>, Term<'a>)>,
    /// The schema for the keys that neither `properties` nor `patterns` covers.
    pub additional: Option<Term<'a>>,
}

/// The values that meet all of these conditions. Each condition applies only to values of its own type.
#[derive(Clone, Debug)]
pub(super) struct Shape<'a> {
    pub kinds: Kinds,

    /// A number must lie in one of these intervals.
    pub intervals: Vec<Interval>,
    pub multiple_of: Option<BigDecimal>,

    pub length: Count,
    pub patterns: Vec<Rc<Pattern>>,
    /// The strings that an `enum` or a `const` allows, if there is one.
    pub texts: Option<BTreeSet<&'a str>>,

    pub item_count: Count,
    pub items: Vec<Rc<ItemRules<'a>>>,

    pub member_count: Count,
    pub members: Vec<Rc<MemberRules<'a>>>,
    pub required: BTreeSet<&'a str>,
    /// What `propertyNames` asks of every key.
    pub keys: Vec<Term<'a>>,
}

impl<'a> Shape<'a> {
    /// The shape of all values of these kinds.
    pub fn of(kinds: impl Into<Kinds>) -> Self {
        Self {
            kinds: kinds.into(),
            intervals: vec![Interval::default()],
            multiple_of: None,
            length: Count::ANY,
            patterns: Vec::new(),
            texts: None,
            item_count: Count::ANY,
            items: Vec::new(),
            member_count: Count::ANY,
            members: Vec::new(),
            required: BTreeSet::new(),
            keys: Vec::new(),
        }
    }

    pub fn any() -> Self {
        Self::of(Kinds::ALL)
    }

    /// Shapes whose union is exactly these values. All scalars share one.
    pub fn of_constants(values: impl IntoIterator<Item = &'a Value>) -> Vec<Self> {
        let mut shapes = Vec::new();
        let mut kinds = Vec::new();
        let mut intervals = Vec::new();
        let mut texts = BTreeSet::new();
        for value in values {
            match value {
                Value::Null => kinds.push(Kind::Null),
                Value::Bool(flag) => kinds.push(if *flag { Kind::True } else { Kind::False }),
                Value::Number(number) => intervals.push(Interval::point(decimal(number))),
                Value::String(text) => _ = texts.insert(text.as_str()),
                Value::Array(items) => {
                    let rules = ItemRules { prefix: items.iter().map(Term::Constant).collect(), rest: None };
                    let item_count = Count::exactly(items.len());
                    shapes.push(Self { item_count, items: vec![rules.into()], ..Self::of(Kind::Array) });
                }
                Value::Object(members) => {
                    let properties = members.iter().map(|(key, value)| (key.as_str(), Term::Constant(value))).collect();
                    let additional = Some(Term::nothing());
                    let rules = MemberRules { properties: Some(properties), patterns: Vec::new(), additional };
                    let required = members.keys().map(String::as_str).collect();
                    shapes.push(Self { members: vec![rules.into()], required, ..Self::of(Kind::Object) });
                }
            }
        }
        let kinds = Kinds::from_iter(kinds.into_iter().chain([Kind::Number, Kind::String]));
        shapes.extend(Self { intervals, texts: Some(texts), ..Self::of(kinds) }.pruned());
        shapes
    }

    /// An estimate of the work of copying this shape, or of intersecting it with another.
    pub fn size(&self) -> usize {
        let lists = [self.patterns.len(), self.items.len(), self.members.len(), self.required.len(), self.keys.len()];
        4 + self.intervals.len() + self.texts.as_ref().map_or(0, BTreeSet::len) + lists.iter().sum::<usize>()
    }

    /// The intersection of two shapes, unless it is plainly empty.
    pub fn and(&self, other: &Self) -> Option<Self> {
        let kinds = self.kinds.and(other.kinds);
        if kinds == Kinds::NONE {
            return None;
        }
        let intervals =
            self.intervals.iter().flat_map(|ours| other.intervals.iter().filter_map(|theirs| ours.and(theirs)));
        let shape = Self {
            kinds,
            intervals: intervals.collect(),
            multiple_of: merge(&self.multiple_of, &other.multiple_of, common_multiple),
            length: self.length.and(other.length),
            patterns: union(&self.patterns, &other.patterns),
            texts: merge(&self.texts, &other.texts, |ours, others| ours & others),
            item_count: self.item_count.and(other.item_count),
            items: union(&self.items, &other.items),
            member_count: self.member_count.and(other.member_count),
            members: union(&self.members, &other.members),
            required: &self.required | &other.required,
            keys: [&self.keys[..], &other.keys].concat(),
        };
        shape.pruned()
    }

    /// Drops the kinds whose conditions plainly contradict each other.
    fn pruned(mut self) -> Option<Self> {
        let contradictions = [
            (Kind::Number, self.intervals.is_empty()),
            (Kind::String, self.length.is_empty() || self.texts.as_ref().is_some_and(BTreeSet::is_empty)),
            (Kind::Array, self.item_count.is_empty()),
            (Kind::Object, self.member_count.is_empty() || self.required.len() > self.member_count.max),
        ];
        let impossible = contradictions.into_iter().filter_map(|(kind, is_empty)| is_empty.then_some(kind));
        self.kinds = self.kinds.without(impossible.collect());
        (self.kinds != Kinds::NONE).then_some(self)
    }

    /// The terms that all hold for an array's item.
    pub fn item_terms(&self, index: usize) -> Vec<Term<'a>> {
        self.items.iter().filter_map(|rules| rules.prefix.get(index).copied().or(rules.rest)).collect()
    }

    /// The patterns of every `patternProperties`.
    pub fn key_patterns(&self) -> Vec<Rc<Pattern>> {
        self.members.iter().flat_map(|rules| &rules.patterns).map(|(pattern, _)| pattern.clone()).collect()
    }

    /// The terms that all hold for an object's member. `key` is `None` for one that no schema names. `matches` has a
    /// bit for each of the [`key_patterns`](Self::key_patterns) that the key matches; without it, they may all do so or
    /// not.
    pub fn member_terms(&self, key: Option<&str>, matches: Option<u64>) -> Vec<Term<'a>> {
        let mut is_match = (0..u64::BITS).map(|bit| matches.is_some_and(|bits| bits >> bit & 1 == 1));
        let mut terms = Vec::new();
        for rules in &self.members {
            let earlier = terms.len();
            terms.extend(key.and_then(|key| rules.properties.as_ref()?.get(key)));
            terms.extend(rules.patterns.iter().filter(|_| is_match.next() == Some(true)).map(|&(_, term)| term));
            if terms.len() == earlier && (matches.is_some() || rules.patterns.is_empty()) {
                terms.extend(rules.additional);
            }
        }
        terms
    }
}

/// Combines two optional conditions with `both`, or gives the one that is present.
fn merge<T: Clone>(first: &Option<T>, second: &Option<T>, both: impl Fn(&T, &T) -> T) -> Option<T> {
    match (first, second) {
        (Some(first), Some(second)) => Some(both(first, second)),
        _ => first.as_ref().or(second.as_ref()).cloned(),
    }
}

/// The items of both lists, with those that they share only once.
fn union<T>(first: &[Rc<T>], second: &[Rc<T>]) -> Vec<Rc<T>> {
    let is_new = |item: &&Rc<T>| !first.iter().any(|known| Rc::ptr_eq(known, item));
    first.iter().chain(second.iter().filter(is_new)).cloned().collect()
}
