//! A profile as the HTML page of a dump shows it.

use std::collections::{HashMap, VecDeque};

use serde_json::json;

use super::{Profile, StepProfile};
use crate::{Dump, Error, Result};

impl Dump {
    /// Lays a profile's times over the steps of the HTML page. The other formats stay as they are.
    ///
    /// The dump must be of fused steps or of a plan, and have every step that the profile has.
    pub fn with_profile(mut self, profile: &Profile) -> Result<Self> {
        let Some(steps) = self.steps() else {
            return Err(Error::InvalidOption("a profile times fused steps, so it needs stage fused or plan".into()));
        };
        // Sampling is no step of a dump.
        let timed = || profile.steps.iter().filter(|step| step.op != "sample");
        // Steps of one name, as transfers may be, pair up in order.
        let mut unpaired = HashMap::<&str, VecDeque<&StepProfile>>::new();
        for step in timed() {
            unpaired.entry(&step.name).or_default().push_back(step);
        }
        let paired = Vec::from_iter(steps.names().map(|name| unpaired.get_mut(name)?.pop_front()));
        if let Some(step) = timed().find(|step| !unpaired[step.name.as_str()].is_empty()) {
            return Err(Error::InvalidOption(format!(
                "the profile of {} has a step {} that this dump lacks; give the model and the options that were profiled",
                profile.model, step.name
            )));
        }
        self.timings = json!({"title": profile.title(), "wall_seconds": profile.wall_seconds, "steps": paired});
        Ok(self)
    }
}
