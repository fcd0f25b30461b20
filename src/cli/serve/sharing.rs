//! Divides the memory of each device among the models of one server.
//!
//! Each model is loaded with its part as its memory limit, so its KV cache cannot grow into another's.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use tensorweld::{Device, Info, LoadOptions, ModelFile};
use tensorweld_server::Reservation;

/// Needs are rounded up to this many parts of a budget, which bounds the sums that have to be tried.
const BUDGET_UNITS: u64 = 4096;

/// One model's part of the memory.
pub struct Share {
    /// The options with which to load it.
    pub options: LoadOptions,
    pub reservations: Vec<Reservation>,
}

/// What one model would take of one device, if it were alone.
struct Need {
    /// The device's name, which is numbered if the model names it several times.
    device: String,
    bytes: u64,
    /// What the device has, if it tells.
    budget: Option<u64>,
}

/// What a model is and needs with these options. It fails if the model would not fit.
pub fn fitting_info(file: &ModelFile, options: &LoadOptions) -> Result<Info> {
    let info = file.info(options)?;
    if let Some(refusal) = &info.refusal {
        bail!("{refusal}");
    }
    Ok(info)
}

/// Gives each model its share, from its options and what it would take with them if it were alone.
pub fn divide(models: &[(LoadOptions, Info)]) -> Vec<Share> {
    let needs = Vec::from_iter(models.iter().map(|(options, info)| needs(options, info)));
    let share = |((options, info), own): (&(LoadOptions, Info), &Vec<Need>)| {
        let mut options = settled(options, info);
        let reserve = |need: &Need| {
            let rivals = Vec::from_iter(needs.iter().flatten().filter(|rival| rival.device == need.device));
            let budget = rivals.iter().filter_map(|rival| rival.budget).min().unwrap_or(u64::MAX);
            let bytes = part(need.bytes, &Vec::from_iter(rivals.iter().map(|rival| rival.bytes)), budget);
            Reservation { device: need.device.clone(), bytes, budget }
        };
        let reservations = Vec::from_iter(own.iter().map(reserve));
        if own.iter().all(|need| need.budget.is_some()) {
            options.memory_limits = reservations.iter().map(|reservation| reservation.bytes).collect();
        }
        Share { options, reservations }
    };
    models.iter().zip(&needs).map(share).collect()
}

/// The options with the choice of `--device auto` written out, so that it does not depend on what else is loaded.
fn settled(options: &LoadOptions, info: &Info) -> LoadOptions {
    let mut options = options.clone();
    if options.devices.iter().all(|&device| device == Device::Auto) {
        let offloaded: usize = info.placement.iter().map(|share| share.expert_layers).sum();
        let devices = info.placement.iter().map(|share| share.device);
        options.devices = devices.filter(|&device| offloaded == 0 || device != Device::Cpu).collect();
        options.cpu_experts = offloaded;
    }
    options
}

fn needs(options: &LoadOptions, info: &Info) -> Vec<Need> {
    // Without a limit for each of its devices, nothing bounds a model, so it must have them to itself.
    let is_bounded = info.placement.iter().all(|share| share.limit_bytes.is_some());
    let mut seen = BTreeMap::<String, usize>::new();
    let mut needs = Vec::new();
    for share in &info.placement {
        let nth = seen.entry(share.device.to_string()).or_default();
        *nth += 1;
        let device = if *nth == 1 { share.device.to_string() } else { format!("{} #{nth}", share.device) };
        // A stated limit is for each mention of a device, but its free memory is for all of them together.
        let mentions = info.placement.iter().filter(|other| other.device == share.device).count() as u64;
        let budget =
            share.limit_bytes.map(|limit| if options.memory_limits.is_empty() { limit / mentions } else { limit });
        // Loading leaves a tenth of a limit unused. Experts that stay in the file are as quick as they have memory.
        let bytes = share.full_memory_bytes.saturating_add(share.full_memory_bytes / 8 + share.mapped_bytes);
        needs.push(Need { device, bytes: if is_bounded { bytes } else { u64::MAX }, budget });
    }
    needs
}

/// The part of `budget` for a model that needs `own` bytes, where `all` has the need of every model.
///
/// Every need is scaled up by the same factor, as far as it can be while all models that fitted together still do.
fn part(own: u64, all: &[u64], budget: u64) -> u64 {
    let units = |bytes: u64| {
        let units = (u128::from(bytes) * u128::from(BUDGET_UNITS)).div_ceil(budget.max(1).into());
        units.clamp(1, BUDGET_UNITS.into()) as u64
    };
    let mut sums = BTreeSet::from([0]);
    for &need in all {
        let larger = Vec::from_iter(sums.iter().map(|sum| sum + units(need)).filter(|&sum| sum <= BUDGET_UNITS));
        sums.extend(larger);
    }
    let fullest = sums.last().copied().unwrap_or(BUDGET_UNITS);
    (u128::from(budget) * u128::from(units(own)) / u128::from(fullest)) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts<const N: usize>(needs: [u64; N]) -> [u64; N] {
        needs.map(|own| part(own, &needs, 4096))
    }

    #[test]
    fn spare_memory_is_shared_out_without_parting_models_that_fit_together() {
        assert_eq!(parts([100, 300]), [1024, 3072]);
        assert_eq!(parts([3000, 3000]), [4096, 4096]);
        assert_eq!(parts([200, 3000, 3000]), [256, 3840, 3840]);
        assert_eq!(parts([1000, u64::MAX]), [1000, 4096]);
    }
}
