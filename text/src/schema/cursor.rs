//! A position inside a JSON value that is being generated, and the branches of the schema that the value may still
//! match.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::automaton::State;
use super::branch::{Branch, Kind, Member, Objects};
use super::count::Count;
use super::strings::{Strings, with_prefix};
use super::{MAX_DEPTH, NodeId, Schemas};

/// One event in writing a JSON value, whatever its syntax, as a streaming parser would report it. The grammar ensures
/// that events come in a well-formed order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum JsonEvent {
    /// A value begins. `null`, `true` and `false` end at once.
    Begin(Kind),
    /// The next character of a number, or of a string or a key after decoding.
    Character(char),
    /// A number, a string, an array or an object ends.
    End(Kind),
    /// The array has another item.
    Item,
    /// The object has another member, whose key follows.
    Key,
    /// The key ends, and the member's value follows.
    EndKey,
}

/// A branch that an open array or object may still match.
#[derive(Clone, Copy)]
struct Candidate {
    branch: usize,
    /// The schema that this branch gives to the item or member that is being written.
    child: NodeId,
}

/// An array or an object that is open. The outermost container is neither, and only holds the value.
#[derive(Clone, Default)]
struct Container {
    parent: Option<Arc<Container>>,
    depth: usize,
    candidates: Vec<Candidate>,
    item_count: usize,
    /// The keys so far, without those that no candidate names or counts.
    keys: Arc<BTreeSet<String>>,
}

/// The number, string or key that is being written.
#[derive(Clone, Default)]
struct Scalar {
    /// The branches that the scalar may still match, each with the state of its automaton. For a key, these are the
    /// object's branches.
    branches: Vec<(usize, State)>,
    /// The text so far. It stays empty for a string that no `enum` lists, which may be long.
    text: String,
    /// The number of characters so far.
    length: usize,
}

/// A position in a value that is checked against a schema. After every event that it accepts, the value can still be
/// completed to a valid one. Cloning it is cheap.
#[derive(Clone)]
pub(crate) struct Cursor {
    container: Arc<Container>,
    scalar: Scalar,
}

impl Cursor {
    /// A cursor in front of a value that must match one of `nodes`.
    pub fn new(nodes: impl IntoIterator<Item = NodeId>) -> Self {
        let candidates = nodes.into_iter().map(|child| Candidate { branch: 0, child }).collect();
        Self { container: Arc::new(Container { candidates, ..Container::default() }), scalar: Scalar::default() }
    }

    /// Whether the value, which is complete, matches this one of the nodes that the cursor started with.
    pub fn has_met(&self, node: NodeId) -> bool {
        self.container.candidates.iter().any(|candidate| candidate.child == node)
    }

    /// An estimate of the work that the next event takes, in units of one simple branch.
    pub fn cost(&self, schemas: &Schemas) -> usize {
        let cost = |&(branch, _): &(usize, State)| match &schemas.branches[branch] {
            Branch::Number(numbers) => 8 * numbers.interval_count(),
            Branch::Object(object) => 1 + object.named.len() / 16,
            _ => 1,
        };
        self.container.candidates.len() + self.scalar.branches.iter().map(cost).sum::<usize>()
    }

    /// Whether the open string or key must be one that the schema lists, or is canonical only if it is.
    pub fn is_spelled_out(&self, schemas: &Schemas) -> bool {
        self.scalar.branches.iter().all(|&(branch, _)| match &schemas.branches[branch] {
            Branch::Object(object) => object.prefers_named || !object.others.is_live[0],
            branch => matches!(branch, Branch::String(Strings::Listed(_))),
        })
    }

    /// Takes an event. It returns false if no valid value begins like this, and the cursor is then of no further use.
    ///
    /// With `canonical_only`, it also rejects what is valid but unlikely to be wanted: see
    /// [`ReplyParser::mask_logits`](crate::ReplyParser::mask_logits).
    pub fn take(&mut self, schemas: &Schemas, event: JsonEvent, canonical_only: bool) -> bool {
        match event {
            JsonEvent::Begin(kind) => self.begin(schemas, kind),
            JsonEvent::Character(character) => self.grow(schemas, character, canonical_only),
            JsonEvent::End(Kind::Array | Kind::Object) => self.close(schemas),
            JsonEvent::End(_) => self.end_scalar(schemas),
            JsonEvent::Item => self.begin_item(schemas),
            JsonEvent::Key => {
                self.scalar.branches.extend(self.container.candidates.iter().map(|candidate| (candidate.branch, 0)));
                self.keep_live(schemas, canonical_only)
            }
            JsonEvent::EndKey => self.end_key(schemas, canonical_only),
        }
    }

    /// Begins a value of this kind, with the branches that admit one at this depth.
    fn begin(&mut self, schemas: &Schemas, kind: Kind) -> bool {
        let depth = self.container.depth;
        let branches = self.container.candidates.iter().flat_map(|candidate| schemas.branches_of(candidate.child));
        let fits = |&index: &usize| {
            schemas.branches[index].kind() == kind && schemas.branch_heights[index] + depth <= MAX_DEPTH
        };
        let branches = BTreeSet::from_iter(branches.filter(fits));
        if branches.is_empty() {
            return false;
        }
        match kind {
            Kind::Null | Kind::True | Kind::False => return self.complete(schemas, &branches),
            Kind::Number | Kind::String => self.scalar.branches.extend(branches.into_iter().map(|branch| (branch, 0))),
            Kind::Array | Kind::Object => {
                let candidates = branches.into_iter().map(|branch| Candidate { branch, child: NodeId(0) }).collect();
                let parent = Some(self.container.clone());
                self.container = Arc::new(Container { parent, depth: depth + 1, candidates, ..Container::default() });
            }
        }
        true
    }

    /// Keeps the candidates that admit the value which has just ended, given the `branches` that it matched.
    fn complete(&mut self, schemas: &Schemas, branches: &BTreeSet<usize>) -> bool {
        let candidates = &mut Arc::make_mut(&mut self.container).candidates;
        candidates.retain(|candidate| branches.range(schemas.branches_of(candidate.child)).next().is_some());
        !candidates.is_empty()
    }

    /// Adds a character to the open scalar.
    fn grow(&mut self, schemas: &Schemas, character: char, canonical_only: bool) -> bool {
        let mut needs_text = false;
        for (branch, state) in &mut self.scalar.branches {
            match &schemas.branches[*branch] {
                Branch::String(Strings::Matching(strings)) => *state = strings.automaton.next(*state, character),
                Branch::Object(object) => {
                    *state = object.others.automaton.next(*state, character);
                    needs_text = true;
                }
                _ => needs_text = true,
            }
        }
        self.scalar.text.extend(needs_text.then_some(character));
        self.scalar.length += 1;
        self.keep_live(schemas, canonical_only)
    }

    /// Keeps the branches in which the scalar can still be completed.
    fn keep_live(&mut self, schemas: &Schemas, canonical_only: bool) -> bool {
        let Scalar { branches, text, length } = &mut self.scalar;
        branches.retain(|&(branch, state)| match &schemas.branches[branch] {
            Branch::Number(numbers) => numbers.may_begin_with(text, canonical_only),
            Branch::String(Strings::Listed(texts)) => with_prefix(texts, text, String::as_str).next().is_some(),
            Branch::String(Strings::Matching(strings)) => strings.is_live(state, *length),
            Branch::Object(object) => {
                let capacity = MemberCapacity::new(schemas, &self.container, object, canonical_only);
                (capacity.takes_others() && object.others.is_live[state])
                    || with_prefix(&object.named, text, |member| &member.key).any(|member| capacity.takes(member))
            }
            Branch::Constant(_) | Branch::Array(_) => false,
        });
        !branches.is_empty()
    }

    /// Ends the open number or string.
    fn end_scalar(&mut self, schemas: &Schemas) -> bool {
        let Scalar { branches, text, length } = std::mem::take(&mut self.scalar);
        let is_met = |&(branch, state): &(usize, State)| match &schemas.branches[branch] {
            Branch::Number(numbers) => numbers.contains(&text),
            Branch::String(Strings::Listed(texts)) => texts.binary_search(&text).is_ok(),
            Branch::String(Strings::Matching(strings)) => strings.is_whole(state, length),
            _ => false,
        };
        self.complete(schemas, &branches.into_iter().filter(is_met).map(|(branch, _)| branch).collect())
    }

    /// Begins the next item of the open array.
    fn begin_item(&mut self, schemas: &Schemas) -> bool {
        let Container { candidates, item_count, depth, .. } = Arc::make_mut(&mut self.container);
        candidates.retain_mut(|candidate| {
            let Branch::Array(array) = &schemas.branches[candidate.branch] else { return false };
            candidate.child = array.item(*item_count);
            *item_count < array.count.max && schemas.fits(candidate.child, *depth)
        });
        *item_count += 1;
        !candidates.is_empty()
    }

    /// Ends the open key, and gives each candidate the schema of the value under it.
    fn end_key(&mut self, schemas: &Schemas, canonical_only: bool) -> bool {
        let Scalar { branches, text: key, .. } = std::mem::take(&mut self.scalar);
        let mut is_tracked = false;
        let mut candidates = Vec::new();
        for (branch, state) in branches {
            let Branch::Object(object) = &schemas.branches[branch] else { continue };
            let capacity = MemberCapacity::new(schemas, &self.container, object, canonical_only);
            let member = object.member(&key);
            let child = member.map_or(object.others.nodes[state], |member| member.node);
            // JSON lets a key come twice. In a closed object that would only let a made-up key overwrite a real one.
            let is_admitted = member.is_some_and(|member| capacity.takes(member))
                || (capacity.takes_others()
                    && object.others.is_live[state]
                    && schemas.fits(child, self.container.depth));
            is_tracked |= member.is_some() || object.count != Count::ANY;
            candidates.extend(is_admitted.then_some(Candidate { branch, child }));
        }
        let container = Arc::make_mut(&mut self.container);
        if is_tracked {
            Arc::make_mut(&mut container.keys).insert(key);
        }
        container.candidates = candidates;
        !container.candidates.is_empty()
    }

    /// Ends the open array or object.
    fn close(&mut self, schemas: &Schemas) -> bool {
        let Container { parent: Some(parent), candidates, item_count, keys, .. } = &*self.container else {
            return false;
        };
        let is_met = |&branch: &usize| match &schemas.branches[branch] {
            Branch::Array(array) => *item_count >= array.count.min,
            Branch::Object(object) => {
                keys.len() >= object.count.min && object.required().all(|member| keys.contains(&member.key))
            }
            _ => false,
        };
        let branches = candidates.iter().map(|candidate| candidate.branch).filter(is_met).collect();
        self.container = parent.clone();
        self.complete(schemas, &branches)
    }
}

/// Which further members an open object may have under one of its candidates.
struct MemberCapacity<'a> {
    schemas: &'a Schemas,
    container: &'a Container,
    /// Whether `maxProperties` allows a member besides the required ones.
    has_spare_capacity: bool,
    /// Whether only the members that the schema names are allowed, because only canonical keys are.
    is_held_to_named: bool,
}

impl<'a> MemberCapacity<'a> {
    fn new(schemas: &'a Schemas, container: &'a Container, object: &Objects, canonical_only: bool) -> Self {
        let missing = || object.required().filter(|member| !container.keys.contains(&member.key)).count();
        let has_spare_capacity = object.count.max == usize::MAX || container.keys.len() + missing() < object.count.max;
        Self { schemas, container, has_spare_capacity, is_held_to_named: canonical_only && object.prefers_named }
    }

    /// Whether the object may have this named member next.
    fn takes(&self, member: &Member) -> bool {
        (member.is_required || self.has_spare_capacity)
            && self.schemas.fits(member.node, self.container.depth)
            && !self.container.keys.contains(&member.key)
    }

    /// Whether the object may have a member next that the schema does not name.
    fn takes_others(&self) -> bool {
        self.has_spare_capacity && !self.is_held_to_named
    }
}
