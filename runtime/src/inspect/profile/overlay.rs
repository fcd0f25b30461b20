//! A profile as the HTML page of a dump shows it.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::{Profile, StepProfile};
use crate::{Error, Result};

impl Profile {
    /// The figures for a page whose steps have these names. Steps of one name, as transfers are, pair up in order.
    pub(crate) fn overlay<'n>(&self, names: impl Iterator<Item = &'n str>) -> Result<Value> {
        // Sampling is no step of a dump.
        let fused = || self.steps.iter().filter(|step| step.op != "sample");
        let mut unpaired = HashMap::<&str, VecDeque<&StepProfile>>::new();
        for step in fused() {
            unpaired.entry(&step.name).or_default().push_back(step);
        }
        let paired = Vec::from_iter(names.map(|name| unpaired.get_mut(name)?.pop_front()));
        if let Some(step) = fused().find(|step| !unpaired[step.name.as_str()].is_empty()) {
            return Err(Error::InvalidOption(format!(
                "the profile of {} has a step {} that this dump lacks; give the model and the options that were profiled",
                self.model, step.name
            )));
        }
        Ok(json!({"title": self.title(), "wall_seconds": self.wall_seconds, "steps": paired}))
    }
}
