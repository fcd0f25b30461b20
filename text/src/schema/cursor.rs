//! A place inside a value that is being written, and the branches of the schema that the value may still meet.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::automaton::State;
use super::branch::{Branch, Count, Kind, Member, Objects};
use super::strings::{Strings, with_prefix};
use super::{MAX_DEPTH, NodeId, Schemas};

/// One step in writing a value, whatever its syntax. A grammar sees to it that steps come in an order that makes sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Step {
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
    EndKey,
}

/// A branch that an open array or object may still meet.
#[derive(Clone, Copy)]
struct Candidate {
    branch: usize,
    /// What it asks of the item or member that is being written.
    child: NodeId,
}

/// An array or an object that is open. The outermost is neither, and only holds the value.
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
    /// The branches that it may still meet, each with the state of its automaton. For a key, these are the object's.
    branches: Vec<(usize, State)>,
    /// Empty for a string that no `enum` lists, which may be long.
    text: String,
    length: usize,
}

/// Every step that it accepts leaves a value that can be completed to a valid one. A clone is cheap.
#[derive(Clone)]
pub(crate) struct Cursor {
    container: Arc<Container>,
    scalar: Scalar,
}

impl Cursor {
    /// In front of a value that must meet one of `nodes`.
    pub fn new(nodes: impl IntoIterator<Item = NodeId>) -> Self {
        let candidates = nodes.into_iter().map(|child| Candidate { branch: 0, child }).collect();
        Self { container: Arc::new(Container { candidates, ..Container::default() }), scalar: Scalar::default() }
    }

    /// Whether the value, which is complete, meets this one of its nodes.
    pub fn has_met(&self, node: NodeId) -> bool {
        self.container.candidates.iter().any(|candidate| candidate.child == node)
    }

    /// About the work of the next step, in units of one simple branch.
    pub fn cost(&self, schemas: &Schemas) -> usize {
        let cost = |&(branch, _): &(usize, State)| match &schemas.branches[branch] {
            Branch::Number(numbers) => 8 * numbers.interval_count(),
            Branch::Object(object) => 1 + object.named.len() / 16,
            _ => 1,
        };
        self.container.candidates.len() + self.scalar.branches.iter().map(cost).sum::<usize>()
    }

    /// Whether the string or key that is open can only be one that the schema spells out, or should be when steered.
    pub fn is_spelled_out(&self, schemas: &Schemas) -> bool {
        self.scalar.branches.iter().all(|&(branch, _)| match &schemas.branches[branch] {
            Branch::Object(object) => object.prefers_named || !object.others.is_live[0],
            branch => matches!(branch, Branch::String(Strings::Listed(_))),
        })
    }

    /// Takes a step. After `false`, no valid value begins like this, and the cursor is of no further use.
    ///
    /// With `is_steered`, it also refuses what is valid but unlikely to be wanted: see [`ReplyParser::steer`](crate::ReplyParser::steer).
    pub fn take(&mut self, schemas: &Schemas, step: Step, is_steered: bool) -> bool {
        match step {
            Step::Begin(kind) => self.begin(schemas, kind),
            Step::Character(character) => self.grow(schemas, character, is_steered),
            Step::End(Kind::Array | Kind::Object) => self.close(schemas),
            Step::End(_) => self.end_scalar(schemas),
            Step::Item => self.begin_item(schemas),
            Step::Key => {
                self.scalar.branches.extend(self.container.candidates.iter().map(|candidate| (candidate.branch, 0)));
                self.keep_live(schemas, is_steered)
            }
            Step::EndKey => self.end_key(schemas, is_steered),
        }
    }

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

    /// Keeps the candidates that admit the value which has just ended, and has met `branches`.
    fn complete(&mut self, schemas: &Schemas, branches: &BTreeSet<usize>) -> bool {
        let candidates = &mut Arc::make_mut(&mut self.container).candidates;
        candidates.retain(|candidate| branches.range(schemas.branches_of(candidate.child)).next().is_some());
        !candidates.is_empty()
    }

    fn grow(&mut self, schemas: &Schemas, character: char, is_steered: bool) -> bool {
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
        self.keep_live(schemas, is_steered)
    }

    /// Keeps the branches in which the scalar can still be completed.
    fn keep_live(&mut self, schemas: &Schemas, is_steered: bool) -> bool {
        let Scalar { branches, text, length } = &mut self.scalar;
        branches.retain(|&(branch, state)| match &schemas.branches[branch] {
            Branch::Number(numbers) => numbers.may_begin_with(text, is_steered),
            Branch::String(Strings::Listed(texts)) => with_prefix(texts, text, String::as_str).next().is_some(),
            Branch::String(Strings::Matching(strings)) => strings.is_live(state, *length),
            Branch::Object(object) => {
                let room = Room::new(schemas, &self.container, object, is_steered);
                (room.takes_others() && object.others.is_live[state])
                    || with_prefix(&object.named, text, |member| &member.key).any(|member| room.takes(member))
            }
            Branch::Constant(_) | Branch::Array(_) => false,
        });
        !branches.is_empty()
    }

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

    fn end_key(&mut self, schemas: &Schemas, is_steered: bool) -> bool {
        let Scalar { branches, text: key, .. } = std::mem::take(&mut self.scalar);
        let mut is_tracked = false;
        let mut candidates = Vec::new();
        for (branch, state) in branches {
            let Branch::Object(object) = &schemas.branches[branch] else { continue };
            let room = Room::new(schemas, &self.container, object, is_steered);
            let member = object.member(&key);
            let child = member.map_or(object.others.nodes[state], |member| member.node);
            // JSON lets a key come twice. In a closed object that would only let a made-up key overwrite a real one.
            let is_admitted = member.is_some_and(|member| room.takes(member))
                || (room.takes_others() && object.others.is_live[state] && schemas.fits(child, self.container.depth));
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
struct Room<'a> {
    schemas: &'a Schemas,
    container: &'a Container,
    /// Whether `maxProperties` leaves a place beside those of the required members.
    has_spare_place: bool,
    is_held_to_named: bool,
}

impl<'a> Room<'a> {
    fn new(schemas: &'a Schemas, container: &'a Container, object: &Objects, is_steered: bool) -> Self {
        let missing = || object.required().filter(|member| !container.keys.contains(&member.key)).count();
        let has_spare_place = object.count.max == usize::MAX || container.keys.len() + missing() < object.count.max;
        Self { schemas, container, has_spare_place, is_held_to_named: is_steered && object.prefers_named }
    }

    fn takes(&self, member: &Member) -> bool {
        (member.is_required || self.has_spare_place)
            && self.schemas.fits(member.node, self.container.depth)
            && !self.container.keys.contains(&member.key)
    }

    fn takes_others(&self) -> bool {
        self.has_spare_place && !self.is_held_to_named
    }
}
