//! Profiles, and the difference between two, as tables.

use std::collections::BTreeMap;
use std::fmt;

use super::{Profile, StepProfile};
use crate::units::bytes;

const WORST_STEPS: usize = 8;

impl Profile {
    /// A table of each kind's time here and in an `earlier` profile, largest change first.
    pub fn against(&self, earlier: &Self) -> String {
        let mut kinds = BTreeMap::<(&str, &str), [f64; 2]>::new();
        for (side, profile) in [earlier, self].into_iter().enumerate() {
            profile
                .kinds
                .iter()
                .for_each(|kind| kinds.entry((&kind.name, &kind.op)).or_default()[side] += kind.seconds);
        }
        let mut kinds = Vec::from_iter(kinds);
        let change = |[before, after]: &[f64; 2]| (after - before).abs();
        kinds.sort_by(|a, b| change(&b.1).total_cmp(&change(&a.1)));
        let line = |((name, op), [before, after]): ((&str, &str), [f64; 2])| {
            let ratio = if before > 0.0 && after > 0.0 { format!("{:.2}", after / before) } else { "-".into() };
            format!(
                "{:10.3} {:10.3} {:+10.3} {ratio:>6}  {op:14} {name}\n",
                1e3 * before,
                1e3 * after,
                1e3 * (after - before)
            )
        };
        let whole = line((("wall time", ""), [earlier.wall_seconds, self.wall_seconds]));
        let heading = " before ms   after ms  change ms  ratio  op             kind";
        format!(
            "before: {}\nafter:  {}\n\n{heading}\n{whole}{}",
            earlier.title(),
            self.title(),
            String::from_iter(kinds.into_iter().map(line))
        )
    }

    pub(super) fn title(&self) -> String {
        let Self { model, tokens, depth, .. } = self;
        let devices = Vec::from_iter(self.ceilings.iter().map(|it| it.device.as_str())).join(" + ");
        format!("{model} on {devices}, {tokens} {} at depth {depth}", if *tokens == 1 { "token" } else { "tokens" })
    }

    fn table<'s>(
        &self,
        f: &mut fmt::Formatter<'_>,
        what: &str,
        rows: impl Iterator<Item = &'s StepProfile>,
    ) -> fmt::Result {
        writeln!(
            f,
            "\n   lost ms    time ms  share  steps      bytes     GB/s    Gop/s  ceiling  op             {what}"
        )?;
        for step @ StepProfile { name, op, count, seconds, .. } in rows {
            let [read, computed] = [step.bytes, step.operations].map(|amount| amount as f64 / seconds.max(1e-12) / 1e9);
            let (share, reached) =
                (100.0 * seconds / self.wall_seconds, 100.0 * step.ideal_seconds / seconds.max(1e-12));
            write!(
                f,
                "{:10.3} {:10.3} {share:5.1}% {count:6} {:>10}",
                1e3 * step.lost_seconds(),
                1e3 * seconds,
                bytes(step.bytes)
            )?;
            write!(f, " {read:8.1} {computed:8.1} {reached:7.0}%  {op:14} {name}")?;
            writeln!(
                f,
                "{}",
                if self.ceilings.len() > 1 && !op.is_empty() {
                    format!(" on device {}", step.device)
                } else {
                    String::new()
                }
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rate = self.tokens as f64 / self.wall_seconds;
        writeln!(f, "{}: {:.3} ms, {rate:.2} tok/s", self.title(), 1e3 * self.wall_seconds)?;
        for (at, ceilings) in self.ceilings.iter().enumerate() {
            write!(f, "ceilings of device {at}: {:.1} GB/s", ceilings.bytes_per_second / 1e9)?;
            ceilings.rates().try_for_each(|(name, rate)| write!(f, ", {name} {:.0} GMAC/s", rate / 1e9))?;
            writeln!(f, ", {:.1} µs a launch", 1e6 * ceilings.launch_seconds)?;
        }
        let total = self.total();
        if total.barriers > 0 {
            let serial = 100.0 * total.serial_seconds / self.wall_seconds;
            writeln!(f, "threads: {} barriers, and one works alone for {serial:.2}% of the time", total.barriers)?;
        }
        self.table(f, "kind", [&total].into_iter().chain(&self.kinds))?;
        let mut steps = Vec::from_iter(&self.steps);
        steps.sort_by(|a, b| b.lost_seconds().total_cmp(&a.lost_seconds()));
        self.table(f, "worst steps", steps.into_iter().take(WORST_STEPS))
    }
}
