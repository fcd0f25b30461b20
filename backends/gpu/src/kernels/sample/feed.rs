//! The kernel that lets a forward pass take its tokens from the last sampling, with no trip through the host.

use cubecl::prelude::*;
use tensorweld_driver::{Access, Target};
use tensorweld_graph::SAMPLED_TOKEN_BIT;

use super::params::NO_TOKEN;
use crate::definition::{Definition, Kernel};

/// The token ids that a cube takes. A batch's ids are padded with zeros to a multiple of this.
pub(super) const IDS_PER_CUBE: usize = Target::ALIGNMENT / 4;

/// Replaces each stand-in among a batch's token ids by the token that was sampled from its row. Its buffers are the
/// sampled tokens and the ids.
#[derive(Debug)]
pub(super) struct FeedTokens;

impl Kernel for FeedTokens {
    fn name(&self) -> &'static str {
        "sample_feed"
    }

    fn describe(&self) -> String {
        "sampled tokens into the next forward pass".to_owned()
    }

    fn define(&self, definition: &mut Definition) {
        let sampled = definition.buffer(Access::Read);
        let ids = definition.buffer(Access::Write);
        feed_tokens::expand(definition.scope(), sampled, ids);
    }
}

#[cube]
fn feed_tokens(sampled: &Array<u32>, ids: &mut Array<u32>) {
    if (UNIT_POS_X as usize) < IDS_PER_CUBE {
        let index = CUBE_POS_X as usize * IDS_PER_CUBE + UNIT_POS_X as usize;
        let id = ids[index];
        if id >= SAMPLED_TOKEN_BIT {
            let token = sampled[(id - SAMPLED_TOKEN_BIT) as usize];
            ids[index] = select(token == NO_TOKEN, 0u32, token);
        }
    }
}
