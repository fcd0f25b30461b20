//! What a template does with tools, system messages and efforts, found by trying it.

use serde_json::{Value, json};

use super::round_trip::ToolHabits;
use super::{ChatTemplate, plain_tools};
use crate::markup::{CallSyntax, Thought};
use crate::reply::call_syntax_of;
use crate::{Effort, Role};

#[derive(Debug)]
pub(super) struct Habits {
    /// The format of its calls. It is `None` if the template has no prompt for tools, or the format has no parser.
    pub syntax: Option<CallSyntax>,
    pub tools: ToolHabits,
    /// The roles of the messages whose `name` it shows.
    pub named_roles: Vec<Role>,
    pub thought: Thought,
    pub has_reasoning: bool,
    /// Whether it opens the reasoning even when it is told not to, as GLM-5.3's does.
    pub always_reasons: bool,
    pub takes_instructions: bool,
    pub keeps_later_instructions: bool,
    /// The efforts that it names, lowest first.
    efforts: Vec<Effort>,
    /// Whether an effort that it does not name renders as none of those do.
    has_unnamed_effort: bool,
}

impl Habits {
    pub fn of(template: &ChatTemplate, source: &str) -> Self {
        let render = |mut variables: Value| {
            (variables["bos_token"], variables["eos_token"]) = ("".into(), "".into());
            let mut variables = variables.as_object().expect("it is written as one").clone();
            variables.entry("tools").or_insert(Value::Null);
            template.render(&variables)
        };
        // Whether each message's text appears, in its place.
        let keeps = |roles: &[&str]| {
            let messages =
                roles.iter().enumerate().map(|(at, role)| json!({"role": role, "content": format!("#{at}#")}));
            let text = render(json!({"messages": Vec::from_iter(messages), "add_generation_prompt": true}));
            let places = (0..roles.len()).map(|at| text.as_ref().ok()?.find(&format!("#{at}#")));
            places.collect::<Option<Vec<_>>>().is_some_and(|places| places.is_sorted())
        };
        let shows_name = |role: &Role| {
            let message = |own: Role| json!({"role": own.name(), "name": format!("#{}#", own.name()), "content": "?"});
            let mut messages = vec![message(Role::User), message(Role::Assistant), message(Role::User)];
            if matches!(role, Role::System | Role::Tool) {
                messages.insert(if *role == Role::System { 0 } else { 2 }, message(*role));
            }
            render(json!({"messages": messages})).is_ok_and(|text| text.contains(&format!("#{}#", role.name())))
        };
        let tools = ToolHabits::of(render, source);
        let syntax = match tools.shows_calls {
            true => call_syntax_of(&tools.round_trip, "#value#"),
            false => plain_tools::asked_syntax(&tools.round_trip),
        };

        let is_named =
            |level: &Effort| ['\'', '"'].iter().any(|quote| source.contains(&format!("{quote}{level}{quote}")));
        let mut efforts: Vec<Effort> = Effort::ALL[1..].iter().copied().filter(is_named).collect();
        efforts.retain(|_| source.contains("reasoning_effort"));
        let with_effort = |level: Effort| {
            let messages = json!([{"role": "user", "content": "?"}]);
            render(json!({"messages": messages, "enable_thinking": true, "reasoning_effort": level.to_string()})).ok()
        };
        let lowest = efforts.first().and_then(|_| with_effort(Effort::Minimal));

        let thought = Thought::of(source);
        let messages = json!([{"role": "user", "content": "?"}]);
        let unthinking = render(json!({"messages": messages, "enable_thinking": false, "add_generation_prompt": true}));
        Self {
            syntax: syntax.filter(|_| tools.shows_tools),
            tools,
            named_roles: [Role::System, Role::User, Role::Assistant, Role::Tool]
                .into_iter()
                .filter(shows_name)
                .collect(),
            thought,
            has_reasoning: source.contains(thought.open) || source.contains(thought.close),
            always_reasons: unthinking.is_ok_and(|text| text.trim_end().ends_with(thought.open)),
            takes_instructions: keeps(&["system", "user"]) || !keeps(&["user"]),
            keeps_later_instructions: keeps(&["system", "user", "system", "assistant", "system", "user", "system"]),
            has_unnamed_effort: lowest.is_some() && efforts.iter().all(|&level| with_effort(level) != lowest),
            efforts,
        }
    }

    /// The nearest level that it knows, or the higher of two. Below them all, its unnamed level is nearer.
    pub fn nearest(&self, wanted: Effort) -> Effort {
        let distance = |level: &&Effort| (**level as usize).abs_diff(wanted as usize);
        let nearest = self.efforts.iter().rev().min_by_key(distance);
        nearest.copied().filter(|_| !(self.has_unnamed_effort && wanted < self.efforts[0])).unwrap_or(wanted)
    }
}
