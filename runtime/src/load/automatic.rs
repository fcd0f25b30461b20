//! Places a model for `--device auto`. The first of these that has room is taken: one GPU; as few cards as hold the
//! model together; cards that offload experts; the CPU.

use std::cmp::Reverse;

use tensorweld_driver::{AdapterKind, Api};

use super::planner::{Candidate, Planner};
use crate::device::{ResolvedDevice, choose_automatically};
use crate::{Device, LoadOptions};

/// If more than one in this many layers must offload their experts, all do. The memory that the others would fill then
/// serves as an expert cache, which holds the experts that are in use.
const FEW_OFFLOADED_LAYERS: usize = 4;

/// What `auto` stands for.
pub(super) struct Choice {
    /// The options, with the devices and any offloaded experts filled in.
    pub options: LoadOptions,
    /// The placement with those options, unless it is on the CPU.
    pub candidate: Option<Candidate>,
    pub reason: String,
}

impl Planner<'_> {
    pub(super) fn choose_devices(&self, options: &LoadOptions) -> Choice {
        let on = |devices: &[Device]| LoadOptions { devices: devices.to_vec(), ..options.clone() };
        let mut accepted = None;
        let mut too_small = Vec::new();
        let (device, reason) = choose_automatically(self.machine, |device| {
            let candidate = self.try_options(&on(&[device])).map_err(|why| format!("cannot run this model: {why}"))?;
            let reason = judge_memory(&candidate).inspect_err(|_| too_small.push(device))?;
            accepted = Some(candidate);
            Ok(reason)
        });
        let alone = Choice { options: on(&[device]), candidate: accepted, reason };
        if alone.candidate.is_some() {
            return alone;
        }

        let cards = self.cards_by_size(&too_small);
        let mut together = (2..=cards.len()).map(|count| on(&cards[..count]));
        let mut offloading =
            (1..=cards.len()).rev().map(|count| on(&cards[..count])).filter(|_| options.cpu_experts == 0);
        let found = together
            .find_map(|options| self.try_together(options))
            .or_else(|| offloading.find_map(|options| self.try_offloading(options)));
        match found {
            Some(choice) => Choice { reason: format!("{}; {}", choice.reason, alone.reason), ..choice },
            None => alone,
        }
    }

    /// The cards among these GPUs that the first one's API shows, those with the most free memory first.
    fn cards_by_size(&self, gpus: &[Device]) -> Vec<Device> {
        let card = |&device: &Device| match ResolvedDevice::new(device, self.machine) {
            ResolvedDevice::Gpu(gpu) if gpu.kind == AdapterKind::Discrete => {
                Some((device, gpu.api, gpu.free_bytes.or(gpu.total_bytes)))
            }
            _ => None,
        };
        let mut cards: Vec<(Device, Api, Option<u64>)> = gpus.iter().filter_map(card).collect();
        let first_api = cards.first().map(|&(_, api, _)| api);
        cards.retain(|&(_, api, _)| Some(api) == first_api);
        cards.sort_by_key(|&(_, _, bytes)| Reverse(bytes));
        cards.into_iter().map(|(device, ..)| device).collect()
    }

    fn try_together(&self, options: LoadOptions) -> Option<Choice> {
        let candidate = self.try_options(&options).ok().filter(Candidate::has_preferred_context)?;
        let reason = format!("the model needs {} GPUs", options.devices.len());
        Some(Choice { options, candidate: Some(candidate), reason })
    }

    /// Offloads the experts of all layers, or of as few as will do if those are few or the host cannot hold all.
    fn try_offloading(&self, options: LoadOptions) -> Option<Choice> {
        let offloading = |cpu_experts| LoadOptions { cpu_experts, ..options.clone() };
        let all = self.try_as_given(&offloading(usize::MAX)).ok().filter(Candidate::has_preferred_context)?;
        let layers = all.expert_layers;
        let host_holds_all = all.placement.devices().all(|assignment| assignment.mapped_bytes == 0);
        let counts = Vec::from_iter(1..=if host_holds_all { layers / FEW_OFFLOADED_LAYERS } else { layers });
        let is_too_few =
            |&count: &usize| !self.try_as_given(&offloading(count)).is_ok_and(|candidate| candidate.suits_streaming());
        let count = counts.get(counts.partition_point(is_too_few)).copied().unwrap_or(layers);

        let options = offloading(count);
        let candidate = self.try_options(&options).ok()?;
        let flag = if count == layers { "all".to_owned() } else { count.to_string() };
        Some(Choice { options, candidate: Some(candidate), reason: format!("the model needs --cpu-experts {flag}") })
    }
}

/// The reason to take a candidate's one GPU, or the reason to pass it over.
fn judge_memory(candidate: &Candidate) -> Result<String, String> {
    let context = candidate.preferred_context;
    match candidate.placement.budget.pools_of(0).min_by_key(|pool| pool.max_tokens()) {
        Some(pool) if pool.max_tokens() < context => Err(format!("has too little memory: {}", pool.compare(context))),
        Some(pool) => Ok(pool.compare(context)),
        None => Ok("the GPU does not tell its memory".to_owned()),
    }
}
