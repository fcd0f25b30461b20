//! Tells why a model does not fit, and finds options with which it would. Each one that is offered has been tried.

use tensorweld_driver::{AdapterKind, Api};

use super::planner::{Candidate, Planner};
use super::{ModelSpec, Purpose};
use crate::units::size_flag;
use crate::{Device, LoadOptions};

/// The smallest batch that is worth offering.
const MIN_OFFERED_BATCH: usize = 64;
/// The bytes added to a suggested memory limit, since the headroom is rounded up.
const ROUNDING_SLACK: u64 = 10;

impl Planner<'_> {
    /// The message for a candidate that does not fit.
    pub(super) fn refusal(&self, candidate: &Candidate, options: &LoadOptions) -> String {
        let Candidate { placement, min_context, .. } = candidate;
        let too_small = placement.budget.pools().iter().filter(|pool| pool.max_tokens() < *min_context);
        let causes = too_small.map(|pool| {
            let device = &placement.devices().nth(pool.devices[0]).expect("a pool has a device").label;
            format!("{device} has too little memory: {}", pool.compare(*min_context))
        });
        let remedy = match &self.remedies(candidate, options)[..] {
            [] => "Take a smaller quantisation of the model, add devices, or close other programs".to_owned(),
            flags => format!("It would fit with {}", flags.join(", or with ")),
        };
        format!("{}. {remedy}", causes.collect::<Vec<_>>().join("; "))
    }

    fn fits(&self, options: &LoadOptions) -> bool {
        self.try_options(options).is_ok_and(|candidate| candidate.fits())
    }

    /// The flags that would each make the model fit.
    fn remedies(&self, candidate: &Candidate, options: &LoadOptions) -> Vec<String> {
        let mut flags = Vec::new();
        let mut offer = |flag: String, changed: LoadOptions| {
            if self.fits(&changed) {
                flags.push(flag);
            }
        };
        let tokens = candidate.max_tokens();
        if tokens > 0 {
            offer(format!("--context {tokens}"), LoadOptions { context: Some(tokens), ..options.clone() });
        }
        if candidate.placement.settings.batch > MIN_OFFERED_BATCH {
            offer(
                format!("--batch {MIN_OFFERED_BATCH}"),
                LoadOptions { batch: Some(MIN_OFFERED_BATCH), ..options.clone() },
            );
        }
        // In an inspection any limit would do, since it stands for the device.
        let pools =
            candidate.placement.budget.pools().iter().filter(|pool| pool.is_stated || self.purpose == Purpose::Loading);
        if let Some(limit) = pools.map(|pool| pool.needed_for(candidate.min_context) + ROUNDING_SLACK).max() {
            offer(
                format!("--memory-limit {}", size_flag(limit)),
                LoadOptions { memory_limits: vec![limit], ..options.clone() },
            );
        }
        if options.expert_cache.is_some_and(|bytes| bytes > 0) {
            offer("no --expert-cache".to_owned(), LoadOptions { expert_cache: None, ..options.clone() });
        }
        if !options.split.is_empty() {
            offer("no --split".to_owned(), LoadOptions { split: Vec::new(), ..options.clone() });
        }
        if options.devices != [Device::Cpu] {
            if let Some(cpu_experts) = self.fewest_cpu_experts(candidate, options) {
                offer(format!("--cpu-experts {cpu_experts}"), LoadOptions { cpu_experts, ..options.clone() });
            }
            for devices in self.other_device_lists(&options.devices) {
                let names: Vec<String> = devices.iter().map(Device::to_string).collect();
                offer(format!("--device {}", names.join(",")), LoadOptions { devices, ..options.clone() });
            }
        }
        if self.fits_without_drafts(options) {
            flags.push("--no-drafts".to_owned());
        }
        flags
    }

    /// A drafter is part of the model's spec, so that is built again.
    fn fits_without_drafts(&self, options: &LoadOptions) -> bool {
        let plain = LoadOptions { no_drafts: true, ..options.clone() };
        let fits =
            |spec: ModelSpec| Planner::new(&spec, self.machine, self.purpose).is_ok_and(|planner| planner.fits(&plain));
        let has_drafter = self.spec.draft_model.is_some() || self.spec.model.has_built_in_drafter();
        has_drafter && ModelSpec::new(&self.spec.file, &plain).is_ok_and(fits)
    }

    /// The fewest layers whose experts must be offloaded to the CPU, found by bisection.
    fn fewest_cpu_experts(&self, candidate: &Candidate, options: &LoadOptions) -> Option<usize> {
        let counts: Vec<usize> = (options.cpu_experts.saturating_add(1)..=candidate.expert_layers).collect();
        let is_too_few = |&cpu_experts: &usize| !self.fits(&LoadOptions { cpu_experts, ..options.clone() });
        counts.get(counts.partition_point(is_too_few)).copied()
    }

    /// The lists to try: every card that the first device's API shows, the named devices with the CPU, and the CPU
    /// alone.
    fn other_device_lists(&self, named: &[Device]) -> Vec<Vec<Device>> {
        let api = if matches!(named[0], Device::Wgpu(_)) { Api::Wgpu } else { Api::Cuda };
        let adapters = self.machine.adapters(api).unwrap_or_default().iter();
        let cards: Vec<_> = adapters
            .filter(|gpu| gpu.kind == AdapterKind::Discrete && gpu.unusable.is_none())
            .map(Device::of)
            .collect();
        let all_cards = (cards.len() > named.len()).then_some(cards);
        let with_cpu = (!named.contains(&Device::Cpu)).then(|| [named, &[Device::Cpu]].concat());
        [all_cards, with_cpu, Some(vec![Device::Cpu])].into_iter().flatten().collect()
    }
}
