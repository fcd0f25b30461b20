//! Group-limited routing: a token's experts may come only from its best few groups of experts.

use tensorweld_graph::{Value, ensure};
use tensorweld_ops::top_k;

use crate::{Key, Result, Source};

/// What is added to the score of an expert that may not be chosen. It is finite because some GPUs assume that every
/// value is.
const EXCLUDED: f32 = -1e30;
/// The maximum number of experts in a group. Ranking a group takes the square of that in work.
const MAX_GROUP_SIZE: usize = 256;

/// Refuses group-limited routing. `key` is the setting that gives the number of groups of experts.
pub fn refuse_expert_groups(source: &Source<'_>, key: Key<'_>) -> Result<()> {
    let groups: usize = source.get(key)?.unwrap_or(1);
    ensure!(groups <= 1, "{} is {groups}; routing by groups of experts is not supported", source.spelling(key));
    Ok(())
}

/// How a router's experts are grouped.
#[derive(Clone, Copy)]
pub(super) struct ExpertGroups {
    n_group: usize,
    /// The number of groups that are kept.
    topk_group: usize,
    /// The number of experts in a group.
    size: usize,
}

/// What a group of experts is ranked by.
#[derive(Clone, Copy)]
pub(super) enum GroupRank {
    /// Its best score, as in DeepSeek-V2.
    Best,
    /// The sum of its two best scores, as in DeepSeek-V3.
    BestTwo,
}

impl ExpertGroups {
    /// Reads the groups, unless all of them are kept.
    pub fn read(source: &Source<'_>, num_experts: usize, num_experts_per_tok: usize) -> Result<Option<Self>> {
        let n_group_key: Key<'_> = ("expert_group_count", &["n_group"]);
        let topk_group_key: Key<'_> = ("expert_group_used_count", &["topk_group"]);
        let n_group: usize = source.get(n_group_key)?.unwrap_or(1);
        if n_group <= 1 {
            return Ok(None);
        }
        let stated = format!("{} is {n_group}", source.spelling(n_group_key));
        let topk_group = source.get(topk_group_key)?.unwrap_or(0);
        let size = num_experts / n_group;
        ensure!(
            size * n_group == num_experts && (2..=MAX_GROUP_SIZE).contains(&size),
            "{stated}, which does not divide {num_experts} experts into groups of 2 to {MAX_GROUP_SIZE}"
        );
        ensure!(
            topk_group <= n_group && topk_group * size >= num_experts_per_tok,
            "{stated} and {} is {topk_group}, which cannot supply {num_experts_per_tok} experts",
            source.spelling(topk_group_key)
        );
        Ok((topk_group < n_group).then_some(Self { n_group, topk_group, size }))
    }

    /// The experts' `scores`, with those outside the best groups lowered so far that they are never chosen.
    pub fn limit(self, scores: Value<'_>, rank: GroupRank) -> Value<'_> {
        let Self { n_group, topk_group, size } = self;
        scores.scoped("groups", |scores| {
            let s = scores.scope();
            let grouped = scores.reshape(&[n_group, size]);
            let group_scores = match rank {
                GroupRank::Best => grouped.max(),
                GroupRank::BestTwo => {
                    let diagonal = (0..size * size).map(|pair| if pair % (size + 1) == 0 { EXCLUDED } else { 0.0 });
                    let pairs = scores.reshape(&[n_group, size, 1]) + scores.reshape(&[n_group, 1, size]);
                    (pairs.reshape(&[n_group, size * size]) + s.constant(&Vec::from_iter(diagonal))).max()
                }
            };
            let numbers = s.constant(&Vec::from_iter((0..n_group).map(|group| group as f32)));
            let kept = numbers.gather(top_k(group_scores.flatten(), topk_group));
            let distances = numbers.reshape(&[n_group, 1]) - kept.reshape(&[1, topk_group]);
            let is_kept = (-distances * distances + 1.0).at_least(0.0).sum();
            (grouped + (-is_kept + 1.0) * EXCLUDED).flatten()
        })
    }
}
