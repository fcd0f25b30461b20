//! Finds the dead ends of a request's grammar, which would strand a model, and its left recursion, which would keep the
//! matcher from ever reading a character.

use petgraph::algo::toposort;
use petgraph::graph::DiGraph;

use crate::grammar::Rule;

/// The limit on the iterations to a fixed point. Rules are mostly written from the top down and are visited from the
/// bottom up, so real grammars take two or three.
const MAX_ITERATIONS: usize = 100;

/// For each rule, whether it matches any text or, with `is_empty_wanted`, whether it matches the empty text.
fn matching_rules(rules: &[Rule], is_empty_wanted: bool) -> Result<Vec<bool>, String> {
    let mut matching = vec![false; rules.len()];
    for _ in 0..MAX_ITERATIONS {
        let mut has_changed = false;
        for index in (0..rules.len()).rev().chain(0..rules.len()) {
            if !matching[index] && matches(&rules[index], &matching, is_empty_wanted) {
                matching[index] = true;
                has_changed = true;
            }
        }
        if !has_changed {
            return Ok(matching);
        }
    }
    Err("its rules depend on each other too deeply".into())
}

/// What [`matching_rules`] says of one rule, given what is `known` so far of the rules that it calls.
fn matches(rule: &Rule, known: &[bool], is_empty_wanted: bool) -> bool {
    match rule {
        Rule::Char(set) => !is_empty_wanted && !set.is_empty(),
        Rule::Sequence(rules) => rules.iter().all(|rule| matches(rule, known, is_empty_wanted)),
        Rule::Choice(rules) => rules.iter().any(|rule| matches(rule, known, is_empty_wanted)),
        Rule::Repeat { body, min, .. } => *min == 0 || matches(body, known, is_empty_wanted),
        Rule::Call(index) => known[*index],
        Rule::Before { .. } | Rule::After(_) | Rule::Act(_) | Rule::Control(_) => true,
    }
}

/// Removes the paths that can never be completed, such as those into a rule that needs itself.
pub(crate) fn without_dead_ends(mut rules: Vec<Rule>) -> Result<Vec<Rule>, String> {
    let matching = matching_rules(&rules, false)?;
    if !matching[0] {
        return Err("it matches no text".into());
    }
    for rule in &mut rules {
        prune(rule, &matching);
    }
    Ok(rules)
}

/// Replaces each part of a rule that matches no text with one that fails at once, and returns whether the rule matches
/// any.
fn prune(rule: &mut Rule, known: &[bool]) -> bool {
    let is_live = match rule {
        Rule::Sequence(rules) => rules.iter_mut().all(|rule| prune(rule, known)),
        Rule::Choice(rules) => {
            rules.retain_mut(|rule| prune(rule, known));
            !rules.is_empty()
        }
        Rule::Repeat { body, min, .. } => prune(body, known) || *min == 0,
        _ => matches(rule, known, false),
    };
    if !is_live {
        *rule = Rule::Choice(Vec::new());
    }
    is_live
}

/// Joins the alternatives of the rule at `index`, and removes direct left recursion: `list: list "," item | item`
/// becomes `list: item ("," item)*`.
pub(super) fn without_left_recursion(index: usize, alternatives: Vec<Vec<Rule>>) -> Rule {
    let is_recursive = |rules: &Vec<Rule>| matches!(rules.first(), Some(Rule::Call(first)) if *first == index);
    let (recursive, plain): (Vec<_>, Vec<_>) = alternatives.into_iter().partition(is_recursive);
    let plain = Rule::Choice(plain.into_iter().map(Rule::Sequence).collect());
    if recursive.is_empty() {
        return plain;
    }
    let suffixes = recursive.into_iter().map(|rules| Rule::Sequence(rules.into_iter().skip(1).collect()));
    Rule::Sequence(vec![plain, Rule::Choice(suffixes.collect()).many()])
}

/// A rule that can reach itself without reading a character, if there is one.
pub(super) fn left_recursive_rule(rules: &[Rule]) -> Result<Option<usize>, String> {
    let may_be_empty = matching_rules(rules, true)?;
    let mut calls = Vec::new();
    for (index, rule) in rules.iter().enumerate() {
        first_calls(rule, &may_be_empty, &mut |callee| calls.push((index, callee)));
    }
    let graph = DiGraph::<(), (), usize>::from_edges(calls);
    Ok(toposort(&graph, None).err().map(|cycle| cycle.node_id().index()))
}

/// Reports the rules that `rule` may call before it has read a character, and returns whether it may read none.
fn first_calls(rule: &Rule, may_be_empty: &[bool], report: &mut impl FnMut(usize)) -> bool {
    match rule {
        Rule::Sequence(rules) => rules.iter().all(|rule| first_calls(rule, may_be_empty, report)),
        Rule::Choice(rules) => rules.iter().filter(|rule| first_calls(rule, may_be_empty, report)).count() > 0,
        Rule::Repeat { body, min, .. } => first_calls(body, may_be_empty, report) || *min == 0,
        Rule::Call(index) => {
            report(*index);
            may_be_empty[*index]
        }
        _ => matches(rule, may_be_empty, true),
    }
}
