//! Turns a request's own grammar into rules: a regular expression, a choice of texts, GBNF or Lark.

mod analysis;
mod parser;

pub(super) use analysis::without_dead_ends;
pub(super) use parser::parse;
use regex_syntax::hir::{Hir, HirKind, Look};

use super::{CharSet, Rule};
use crate::schema::character_sets;

/// The maximum depth of the prefix tree of a choice. Below it, the remaining texts are simply listed.
const MAX_FORKS: usize = 32;

/// The rule that matches the same texts as a regular expression.
pub(super) fn rule_of_regex(regex: &Hir) -> Result<Rule, String> {
    let rules_of = |regexes: &[Hir]| regexes.iter().map(rule_of_regex).collect::<Result<_, _>>();
    Ok(match regex.kind() {
        // The whole answer must match, so its ends are implied.
        HirKind::Empty | HirKind::Look(Look::Start | Look::End) => Rule::EMPTY,
        HirKind::Look(_) => return Err("word and line boundaries are not supported".into()),
        HirKind::Literal(_) | HirKind::Class(_) => {
            Rule::Sequence(character_sets(regex).into_iter().map(|set| CharSet::new(set, false).into()).collect())
        }
        HirKind::Repetition(repetition) => rule_of_regex(&repetition.sub)?.repeat(repetition.min, repetition.max),
        HirKind::Capture(capture) => rule_of_regex(&capture.sub)?,
        HirKind::Concat(regexes) => Rule::Sequence(rules_of(regexes)?),
        HirKind::Alternation(regexes) => Rule::Choice(rules_of(regexes)?),
    })
}

/// The rule that matches any of these texts. It is a prefix tree, so that a long list costs little at each character.
pub(super) fn rule_of_texts(mut texts: Vec<String>) -> Rule {
    texts.sort_unstable();
    texts.dedup();
    prefix_tree(&Vec::from_iter(texts.iter().map(String::as_str)), 0)
}

fn prefix_tree(sorted: &[&str], forks: usize) -> Rule {
    let groups = sorted.chunk_by(|first, second| forks < MAX_FORKS && first.chars().next() == second.chars().next());
    let branches = groups.map(|group| {
        let common = group[0].chars().zip(group[group.len() - 1].chars()).take_while(|(first, last)| first == last);
        let common: usize = common.map(|(character, _)| character.len_utf8()).sum();
        let rests = Vec::from_iter(group.iter().map(|text| &text[common..]));
        let rest = if group.len() == 1 { Rule::EMPTY } else { prefix_tree(&rests, forks + 1) };
        Rule::Sequence(vec![group[0][..common].into(), rest])
    });
    Rule::Choice(branches.collect())
}
