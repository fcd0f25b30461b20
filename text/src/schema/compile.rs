//! Compiles one schema into nodes: each set of terms that holds for some value becomes a node, once.
//!
//! Nodes wait in a queue and are never built by recursion, so a chain of references may have any length.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde_json::Value;

use super::automaton::Automaton;
use super::branch::{Arrays, Branch, IMPOSSIBLE, Kind, Kinds, Member, Objects, OtherMembers};
use super::budget::Budget;
use super::count::Count;
use super::document::Document;
use super::numbers::Numbers;
use super::pattern::Pattern;
use super::shape::{Shape, Term};
use super::strings::{Matching, Strings};
use super::{MAX_DEPTH, NodeId, Refusal, Schemas, Strictness};

/// The maximum size of one schema, as compact JSON.
const MAX_SCHEMA_BYTES: usize = 256 << 10;

impl Schemas {
    /// Compiles `schema`, restricted to values of `kinds`, and returns its node. After a refusal, all earlier nodes are
    /// as they were.
    pub fn add(&mut self, schema: &Value, kinds: Kinds, strictness: Strictness) -> Result<NodeId, Refusal> {
        let bytes = schema.to_string().len();
        if bytes > MAX_SCHEMA_BYTES {
            return Err(format!("it has {bytes} bytes, and the limit is {MAX_SCHEMA_BYTES}").into());
        }
        let node_count = self.nodes.len();
        let branch_count = self.branches.len();
        let mut budget = self.budget;
        let root = budget.share(|budget| compile(self, schema, kinds, strictness, budget));
        self.budget = budget;
        if root.is_err() {
            self.nodes.truncate(node_count);
            self.node_heights.truncate(node_count);
            self.branches.truncate(branch_count);
            self.branch_heights.truncate(branch_count);
        }
        root
    }
}

/// Compiles one schema into `schemas`, and returns its root node.
fn compile(
    schemas: &mut Schemas,
    schema: &Value,
    kinds: Kinds,
    strictness: Strictness,
    budget: &mut Budget,
) -> Result<NodeId, Refusal> {
    let first_branch = schemas.branches.len();
    let mut compiler = Compiler {
        document: Document::new(schema, strictness, budget),
        schemas,
        nodes: FxHashMap::default(),
        queue: VecDeque::new(),
        string_sets: FxHashMap::default(),
    };
    let root = compiler.enqueue(vec![Term::Schema(schema)], kinds);
    while let Some(job) = compiler.queue.pop_front() {
        compiler.build(job)?;
    }
    compiler.document.check_disjoint()?;
    find_heights(schemas, root, budget)?;

    let Schemas { branches, node_heights, .. } = schemas;
    for branch in &mut branches[first_branch..] {
        if let Branch::Object(object) = branch {
            object.others.find_live_states(|node| node_heights[node.0] < IMPOSSIBLE);
        }
    }
    match schemas.fits(root, 0) {
        true => Ok(root),
        false if kinds == Kinds::ALL => Err(format!("it admits no value within {MAX_DEPTH} levels of nesting").into()),
        false => Err(format!("it admits no object within {MAX_DEPTH} levels of nesting").into()),
    }
}

/// Lowers the heights of `root` and of all later nodes until none changes. A node that needs itself stays impossible.
fn find_heights(schemas: &mut Schemas, root: NodeId, budget: &mut Budget) -> Result<(), Refusal> {
    schemas.node_heights.resize(schemas.nodes.len(), IMPOSSIBLE);
    schemas.branch_heights.resize(schemas.branches.len(), IMPOSSIBLE);
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        // Most nodes come before those that they need.
        for node in (root.0..schemas.nodes.len()).rev() {
            for index in schemas.branches_of(NodeId(node)) {
                let branch = &schemas.branches[index];
                budget.spend(if let Branch::Object(object) = branch { 1 + object.named.len() / 16 } else { 0 })?;
                let height = branch.height(&schemas.node_heights);
                schemas.branch_heights[index] = height;
                has_changed |= height < schemas.node_heights[node];
                schemas.node_heights[node] = height.min(schemas.node_heights[node]);
            }
        }
    }
    Ok(())
}

/// A node that has yet to get its branches.
struct Job<'a> {
    node: NodeId,
    terms: Vec<Term<'a>>,
    kinds: Kinds,
}

/// The state of compiling one schema.
struct Compiler<'a, 'w> {
    document: Document<'a, 'w>,
    schemas: &'w mut Schemas,
    /// The nodes so far, by the identities of their terms.
    nodes: FxHashMap<Vec<(*const Value, bool)>, NodeId>,
    queue: VecDeque<Job<'a>>,
    /// The sets of strings so far, by their automata and their bounds on length.
    string_sets: FxHashMap<(*const Automaton, Count), Arc<Matching>>,
}

impl<'a> Compiler<'a, '_> {
    /// Adds a node for the values of `kinds` that meet all of `terms`. It gets its branches when its turn comes.
    fn enqueue(&mut self, terms: Vec<Term<'a>>, kinds: Kinds) -> NodeId {
        let node = NodeId(self.schemas.nodes.len());
        self.schemas.nodes.push(0..0);
        self.queue.push_back(Job { node, terms, kinds });
        node
    }

    /// The node of the values that meet all of `terms`.
    fn node(&mut self, mut terms: Vec<Term<'a>>) -> Result<NodeId, Refusal> {
        self.document.budget.spend(4 + terms.len())?;
        let mut identities = BTreeSet::new();
        terms.retain(|term| identities.insert(term.identity()));
        let identities = Vec::from_iter(identities);
        if let Some(&known) = self.nodes.get(&identities) {
            return Ok(known);
        }
        let node = self.enqueue(terms, Kinds::ALL);
        self.nodes.insert(identities, node);
        Ok(node)
    }

    /// Gives a node its branches.
    fn build(&mut self, job: Job<'a>) -> Result<(), Refusal> {
        let mut branches = Vec::new();
        for shape in self.document.all_of(&job.terms)? {
            let kinds = shape.kinds.and(job.kinds);
            self.document.budget.spend(20 + 4 * shape.size())?;
            let constants = [Kind::Null, Kind::True, Kind::False].into_iter().filter(|&kind| kinds.has(kind));
            branches.extend(constants.map(Branch::Constant));
            if kinds.has(Kind::Number) {
                branches.extend(Numbers::new(&shape.intervals, shape.multiple_of.as_ref()).map(Branch::Number));
            }
            if kinds.has(Kind::String) {
                branches.extend(self.strings(&shape)?.map(Branch::String));
            }
            if kinds.has(Kind::Array) {
                branches.push(Branch::Array(self.arrays(&shape)?));
            }
            if kinds.has(Kind::Object) {
                branches.push(Branch::Object(self.objects(&shape)?));
            }
        }
        let first = self.schemas.branches.len();
        self.schemas.nodes[job.node.0] = first..first + branches.len();
        self.schemas.branches.extend(branches);
        Ok(())
    }

    /// The automaton for these patterns, which is built once for a request.
    fn automaton(&mut self, patterns: &[Rc<Pattern>]) -> Result<Arc<Automaton>, Refusal> {
        let sources = Vec::from_iter(patterns.iter().map(|pattern| pattern.source.clone()));
        self.document.budget.spend(sources.iter().map(|source| 1 + source.len() / 64).sum())?;
        let build = || {
            let automaton = self.document.budget.share(|budget| Automaton::new(patterns, budget))?;
            self.schemas.boundaries.extend(automaton.boundaries());
            Ok(Arc::new(automaton))
        };
        self.schemas.automata.entry(sources).or_insert_with(build).clone()
    }

    /// Copies a text that a value must contain exactly, and records its characters as boundaries.
    fn owned(&mut self, text: &str) -> Result<String, Refusal> {
        self.document.budget.spend(text.len() / 8)?;
        self.schemas.boundaries.extend(text.chars().filter(|character| !character.is_ascii()));
        Ok(text.to_owned())
    }

    /// The set of strings that match all of `patterns` and have a `length`, which is built once for a schema.
    fn matching(&mut self, patterns: &[Rc<Pattern>], length: Count) -> Result<Arc<Matching>, Refusal> {
        let automaton = self.automaton(patterns)?;
        let identity = (Arc::as_ptr(&automaton), length);
        if let Some(known) = self.string_sets.get(&identity) {
            return Ok(known.clone());
        }
        let matching = self.document.budget.share(|budget| Matching::new(automaton, patterns.len(), length, budget))?;
        Ok(self.string_sets.entry(identity).or_insert(matching.into()).clone())
    }

    /// The strings that a shape admits, or `None` if it admits none.
    fn strings(&mut self, shape: &Shape) -> Result<Option<Strings>, Refusal> {
        let mut patterns = shape.patterns.clone();
        let matching = loop {
            let cause = match self.matching(&patterns, shape.length) {
                Ok(matching) => break matching,
                Err(cause) => cause,
            };
            self.document.strictness.relax("pattern", cause.clone())?;
            // Leave out the pattern that is too complex even alone, or else the last one.
            let culprit = patterns.iter().position(|pattern| self.automaton(std::slice::from_ref(pattern)).is_err());
            patterns.remove(culprit.or(patterns.len().checked_sub(1)).ok_or(cause)?);
        };
        let Some(texts) = &shape.texts else {
            return Ok(matching.is_live(0, 0).then_some(Strings::Matching(matching)));
        };
        let texts = texts.iter().filter(|text| matching.contains(text)).map(|text| self.owned(text));
        let texts = texts.collect::<Result<Vec<_>, _>>()?;
        Ok((!texts.is_empty()).then_some(Strings::Listed(texts)))
    }

    /// The arrays that a shape admits.
    fn arrays(&mut self, shape: &Shape<'a>) -> Result<Arrays, Refusal> {
        let length = shape.items.iter().map(|rules| rules.prefix.len()).max().unwrap_or(0);
        let prefix = (0..length).map(|index| self.node(shape.item_terms(index))).collect::<Result<_, _>>()?;
        Ok(Arrays { prefix, rest: self.node(shape.item_terms(length))?, count: shape.item_count })
    }

    /// What `propertyNames` asks of a key, with its bounds on length as one more pattern.
    fn key_shape(&mut self, shape: &Shape<'a>) -> Result<Shape<'a>, Refusal> {
        let mut alternatives = self.document.all_of(&shape.keys)?;
        alternatives.retain(|key| key.kinds.has(Kind::String));
        if alternatives.len() > 1 {
            self.document.strictness.relax("propertyNames", "it has several alternatives".into())?;
            return Ok(Shape::any());
        }
        let mut key = alternatives.pop().unwrap_or_else(|| Shape { texts: Some(BTreeSet::new()), ..Shape::any() });
        if key.length != Count::ANY {
            let max = if key.length.max == usize::MAX { String::new() } else { key.length.max.to_string() };
            match self.document.pattern(&format!("^[^]{{{},{max}}}$", key.length.min)) {
                Ok(pattern) => key.patterns.push(pattern),
                Err(cause) => self.document.strictness.relax("propertyNames", cause)?,
            }
        }
        Ok(key)
    }

    /// The objects that a shape admits. One automaton reads a key for both `patternProperties` and `propertyNames`.
    fn objects(&mut self, shape: &Shape<'a>) -> Result<Objects, Refusal> {
        let key = self.key_shape(shape)?;
        let member_patterns = shape.key_patterns();
        let all_patterns = [&member_patterns[..], &key.patterns].concat();
        let (automaton, has_patterns) = match self.automaton(&all_patterns) {
            Ok(automaton) => (automaton, true),
            Err(cause) => {
                self.document
                    .strictness
                    .relax(if key.patterns.is_empty() { "patternProperties" } else { "propertyNames" }, cause)?;
                (self.automaton(&[])?, false)
            }
        };
        // The value under a key, which is `None` if no schema names it, given the patterns that the key matches.
        let terms = |name: Option<&str>, matches: u64| {
            let is_listed = key.texts.as_ref().is_none_or(|texts| name.is_some_and(|name| texts.contains(name)));
            let is_match =
                (member_patterns.len()..all_patterns.len()).all(|bit| !has_patterns || matches >> bit & 1 == 1);
            match is_listed && is_match {
                true => shape.member_terms(name, has_patterns.then_some(matches)),
                false => vec![Term::nothing()],
            }
        };

        let properties = shape.members.iter().flat_map(|rules| rules.properties.iter().flat_map(BTreeMap::keys));
        let names = BTreeSet::from_iter(properties.chain(&shape.required).chain(key.texts.iter().flatten()).copied());
        let mut named = Vec::new();
        for name in names {
            self.document.budget.spend(shape.members.len() + member_patterns.len())?;
            let node = self.node(terms(Some(name), automaton.matches[automaton.run(name)]))?;
            named.push(Member { key: self.owned(name)?, node, is_required: shape.required.contains(name) });
        }
        self.document.budget.spend(automaton.size() / 4)?;
        let nodes =
            automaton.matches.iter().map(|&matches| self.node(terms(None, matches))).collect::<Result<_, _>>()?;

        let lists_properties = shape.members.iter().any(|rules| rules.properties.is_some());
        let asks_for_others =
            shape.members.iter().any(|rules| rules.additional.is_some() || !rules.patterns.is_empty());
        Ok(Objects {
            prefers_named: lists_properties && !asks_for_others && shape.member_count.min <= named.len(),
            named,
            others: OtherMembers { automaton, nodes, is_live: Vec::new() },
            count: shape.member_count,
        })
    }
}
