//! The ranks that a model would have, for `info` and `dump`, which start none.

use std::ops::Range;

use tensorweld_formats::Checkpoint;

use super::ModelSpec;
use super::settings::check_count;
use super::sharding::{LocalRank, Sharding, ranks_on_one_machine};
use crate::device::Machine;
use crate::{LoadOptions, Result};

const MAX_MACHINES: usize = 256;

/// One rank's part of a model, which is all of it if there is one rank.
pub(crate) struct InspectedRank {
    pub spec: ModelSpec,
    pub options: LoadOptions,
    pub machine: Machine,
    /// What the rank computes, in words, if it is one of several.
    pub work: Option<String>,
    /// The layers that it has a part of.
    pub layers: Range<usize>,
}

impl InspectedRank {
    /// The ranks in their order, of which there is at least one. Every machine is taken to be like this one.
    pub fn all(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<impl Iterator<Item = Result<Self>>> {
        let machines = check_count("the number of machines", options.machines, MAX_MACHINES)?.unwrap_or(1);
        let count = ranks_on_one_machine(options, &Machine::this());
        let ranks = machines * count;
        Ok((0..ranks).map(move |rank| {
            let mut spec = ModelSpec::new(checkpoint, options)?;
            let all_layers = 0..spec.model.layers;
            if ranks == 1 {
                return Ok(Self {
                    spec,
                    options: options.clone(),
                    machine: Machine::this(),
                    work: None,
                    layers: all_layers,
                });
            }
            let local = LocalRank { index: rank % count, count };
            let machine = local.own_machine();
            let mut own = local.own_options(options, &machine)?;
            let sharding = Sharding::new(&spec, options, &vec![None; ranks])?;
            sharding.apply(&mut spec, &mut own, rank)?;
            let layers = sharding.layers(rank).map_or(all_layers.clone(), |own| own.start..own.end.min(all_layers.end));
            Ok(Self { spec, options: own, machine, work: Some(sharding.describe(rank)), layers })
        }))
    }

    /// Rank 0, which has the head.
    pub fn first(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<Self> {
        Self::all(checkpoint, options)?.next().expect("there is a rank")
    }
}
