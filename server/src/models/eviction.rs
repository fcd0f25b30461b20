//! Chooses the models that make room for another.

use super::spec::Reservation;

/// The indices of the `residents` to unload so that `wanted` fits. Earlier ones are given up first, and none needlessly.
pub fn choose(wanted: &[Reservation], residents: &[&[Reservation]]) -> Vec<usize> {
    let mut kept: Vec<&Reservation> = Vec::new();
    let mut victims = Vec::new();
    for (index, &resident) in residents.iter().enumerate().rev() {
        let fits = |own: &Reservation| {
            let others = kept.iter().copied().chain(resident).filter(|other| other.device == own.device);
            others.fold(own.bytes, |sum, other| sum.saturating_add(other.bytes)) <= own.budget
        };
        if wanted.iter().all(fits) { kept.extend(resident) } else { victims.push(index) }
    }
    victims
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(device: &str, bytes: u64) -> [Reservation; 1] {
        [Reservation { device: device.to_owned(), bytes, budget: 10 }]
    }

    #[test]
    fn only_models_that_are_in_the_way_are_unloaded() {
        assert!(choose(&on("cpu", 4), &[&on("cpu", 3), &on("cpu", 3)]).is_empty());
        assert_eq!(choose(&on("cpu", 5), &[&on("cpu", 3), &on("cpu", 3)]), [0]);
        assert_eq!(choose(&on("cpu", 5), &[&on("cpu", 1), &on("cpu", 8)]), [1]);
        assert_eq!(choose(&on("cpu", 10), &[&on("cuda:0", 9), &on("cpu", 1), &on("cpu", 1)]), [2, 1]);
    }
}
