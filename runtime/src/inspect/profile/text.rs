//! Profiles, and the difference between two, as tables.

use std::collections::BTreeMap;
use std::fmt;

use super::{Profile, StepProfile};
use crate::units::bytes;

/// The number of single steps that a profile's text lists.
const WORST_STEPS: usize = 8;

/// The seconds that something took in two profiles.
#[derive(Clone, Copy, Default)]
struct Change {
    before: f64,
    after: f64,
}

impl Change {
    fn size(self) -> f64 {
        (self.after - self.before).abs()
    }

    fn line(self, name: &str, op: &str) -> String {
        let before = 1e3 * self.before;
        let after = 1e3 * self.after;
        let ratio = if before > 0.0 && after > 0.0 { format!("{:.2}", after / before) } else { "-".into() };
        format!("{before:10.3} {after:10.3} {:+10.3} {ratio:>6}  {op:14} {name}\n", after - before)
    }
}

impl Profile {
    /// A table of each kind's time here and in an `earlier` profile, largest change first.
    pub fn against(&self, earlier: &Self) -> String {
        let mut changes = BTreeMap::<(&str, &str), Change>::new();
        for kind in &earlier.kinds {
            changes.entry((&kind.name, kind.current_op())).or_default().before += kind.seconds;
        }
        for kind in &self.kinds {
            changes.entry((&kind.name, kind.current_op())).or_default().after += kind.seconds;
        }
        let mut changes = Vec::from_iter(changes);
        changes.sort_by(|(_, a), (_, b)| b.size().total_cmp(&a.size()));

        let mut table = format!("before: {}\nafter:  {}\n\n", earlier.title(), self.title());
        table += " before ms   after ms  change ms  ratio  op             kind\n";
        table += &Change { before: earlier.wall_seconds, after: self.wall_seconds }.line("wall time", "");
        table.extend(changes.into_iter().map(|((name, op), change)| change.line(name, op)));
        table
    }

    pub(super) fn title(&self) -> String {
        let Self { model, tokens, depth, .. } = self;
        let devices = Vec::from_iter(self.ceilings.iter().map(|ceilings| ceilings.device.as_str())).join(" + ");
        format!("{model} on {devices}, {tokens} {} at depth {depth}", if *tokens == 1 { "token" } else { "tokens" })
    }

    /// Writes a table of steps or kinds, whose last column has this heading.
    fn write_table<'s>(
        &self,
        f: &mut fmt::Formatter<'_>,
        heading: &str,
        rows: impl Iterator<Item = &'s StepProfile>,
    ) -> fmt::Result {
        writeln!(
            f,
            "\n   lost ms    time ms  share  steps      bytes     GB/s    Gop/s  ceiling  op             {heading}"
        )?;
        for step in rows {
            let StepProfile { name, op, count, .. } = step;
            let nonzero_seconds = step.seconds.max(1e-12);
            let lost_ms = 1e3 * step.lost_seconds();
            let time_ms = 1e3 * step.seconds;
            let share = 100.0 * step.seconds / self.wall_seconds;
            let bandwidth = step.bytes as f64 / nonzero_seconds / 1e9;
            let rate = step.operations as f64 / nonzero_seconds / 1e9;
            let efficiency = 100.0 * step.ideal_seconds / nonzero_seconds;
            write!(f, "{lost_ms:10.3} {time_ms:10.3} {share:5.1}% {count:6} {:>10}", bytes(step.bytes))?;
            write!(f, " {bandwidth:8.1} {rate:8.1} {efficiency:7.0}%  {op:14} {name}")?;
            if self.ceilings.len() > 1 && !op.is_empty() {
                write!(f, " on device {}", step.device)?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rate = self.tokens as f64 / self.wall_seconds;
        writeln!(f, "{}: {:.3} ms, {rate:.2} tok/s", self.title(), 1e3 * self.wall_seconds)?;
        for (device, ceilings) in self.ceilings.iter().enumerate() {
            write!(f, "ceilings of device {device}: {:.1} GB/s", ceilings.bytes_per_second / 1e9)?;
            for (type_name, rate) in ceilings.rates() {
                write!(f, ", {type_name} {:.0} GMAC/s", rate / 1e9)?;
            }
            writeln!(f, ", {:.1} µs a launch", 1e6 * ceilings.launch_seconds)?;
        }
        let total = self.total();
        if total.barriers > 0 {
            let serial = 100.0 * total.serial_seconds / self.wall_seconds;
            writeln!(f, "threads: {} barriers, and one works alone for {serial:.2}% of the time", total.barriers)?;
        }
        self.write_table(f, "kind", [&total].into_iter().chain(&self.kinds))?;
        let mut steps = Vec::from_iter(&self.steps);
        steps.sort_by(|a, b| b.lost_seconds().total_cmp(&a.lost_seconds()));
        self.write_table(f, "worst steps", steps.into_iter().take(WORST_STEPS))
    }
}
