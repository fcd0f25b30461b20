//! Tells why a model does not fit, and finds options with which it would. Each one that is offered has been tried.

use tensorweld_driver::{Api, Kind};

use super::planner::{Planner, Purpose, Trial};
use crate::engine::Blueprint;
use crate::units::size_flag;
use crate::{Device, LoadOptions};

/// The smallest batch that is worth offering.
const SMALL_BATCH: usize = 64;

impl Planner<'_> {
    pub(super) fn refusal(&self, trial: &Trial, options: &LoadOptions) -> String {
        let Trial { placement, least, .. } = trial;
        let short = placement.budget.pools().iter().filter(|pool| pool.tokens() < *least);
        let causes = short.map(|pool| {
            format!("{} has too little memory: {}", placement.seats[pool.seats[0]].label, pool.compare(*least))
        });
        let remedy = match &self.remedies(trial, options)[..] {
            [] => "Take a smaller quantisation of the model, add devices, or close other programs".to_owned(),
            flags => format!("It would fit with {}", flags.join(", or with ")),
        };
        format!("{}. {remedy}", causes.collect::<Vec<_>>().join("; "))
    }

    fn fits(&self, options: &LoadOptions) -> bool {
        self.try_out(options).is_ok_and(|trial| trial.fits())
    }

    fn remedies(&self, trial: &Trial, options: &LoadOptions) -> Vec<String> {
        let mut flags = Vec::new();
        let mut offer = |flag: String, change: &dyn Fn(&mut LoadOptions)| {
            let mut changed = options.clone();
            change(&mut changed);
            flags.extend(self.fits(&changed).then_some(flag));
        };
        let tokens = trial.tokens();
        if tokens > 0 {
            offer(format!("--context {tokens}"), &|it| it.context = Some(tokens));
        }
        if trial.placement.settings.cpu.batch > SMALL_BATCH {
            offer(format!("--batch {SMALL_BATCH}"), &|it| it.batch = Some(SMALL_BATCH));
        }
        // In an inspection any limit would do, since it stands for the device.
        let pools =
            trial.placement.budget.pools().iter().filter(|pool| pool.is_stated || self.purpose == Purpose::Loading);
        if let Some(limit) = pools.map(|pool| pool.needed_for(trial.least)).max() {
            offer(format!("--memory-limit {}", size_flag(limit + 10)), &|it| it.memory_limits = vec![limit + 10]);
        }
        if !options.split.is_empty() {
            offer("no --split".to_owned(), &|it| it.split.clear());
        }
        if options.devices != [Device::Cpu] {
            if let Some(count) = self.fewest_cpu_experts(trial, options) {
                offer(format!("--cpu-experts {count}"), &|it| it.cpu_experts = count);
            }
            for devices in self.other_devices(&options.devices) {
                let names: Vec<String> = devices.iter().map(Device::to_string).collect();
                offer(format!("--device {}", names.join(",")), &|it| it.devices.clone_from(&devices));
            }
        }
        flags.extend(self.fits_without_drafts(options).then(|| "--no-drafts".to_owned()));
        flags
    }

    /// A drafter is part of the blueprint, so that is made again.
    fn fits_without_drafts(&self, options: &LoadOptions) -> bool {
        let plain = LoadOptions { no_drafts: true, ..options.clone() };
        let fits =
            |blueprint: Blueprint| Planner::new(&blueprint, self.machine, self.purpose).is_ok_and(|it| it.fits(&plain));
        let has_drafter = self.blueprint.drafter.is_some() || self.blueprint.model.has_draft_block();
        has_drafter && Blueprint::new(&self.blueprint.checkpoint, &plain).is_ok_and(fits)
    }

    fn fewest_cpu_experts(&self, trial: &Trial, options: &LoadOptions) -> Option<usize> {
        let counts: Vec<usize> = (options.cpu_experts.saturating_add(1)..=trial.expert_layers).collect();
        let too_few = |&cpu_experts: &usize| !self.fits(&LoadOptions { cpu_experts, ..options.clone() });
        counts.get(counts.partition_point(too_few)).copied()
    }

    /// Every card that the first device's API shows; the named devices with the CPU; and the CPU alone.
    fn other_devices(&self, named: &[Device]) -> Vec<Vec<Device>> {
        let api = if matches!(named[0], Device::Wgpu(_)) { Api::Wgpu } else { Api::Cuda };
        let adapters = self.machine.adapters(api).unwrap_or_default().iter();
        let cards: Vec<_> =
            adapters.filter(|it| it.kind == Kind::Discrete && it.unusable.is_none()).map(Device::of).collect();
        let more_cards = (cards.len() > named.len()).then_some(cards);
        let with_cpu = (!named.contains(&Device::Cpu)).then(|| [named, &[Device::Cpu]].concat());
        [more_cards, with_cpu, Some(vec![Device::Cpu])].into_iter().flatten().collect()
    }
}
