//! Detects a template's capabilities, by rendering trial conversations: what it does with tools, system messages and
//! reasoning efforts.

use serde_json::{Map, Value, json};

use super::plain_tools;
use super::tool_capabilities::ToolCapabilities;
use crate::reply::detect_call_format;
use crate::tags::{CallFormat, ReasoningTags};
use crate::{Effort, Result, Role};

/// What a chat template can show, and in what form.
#[derive(Debug)]
pub(super) struct Capabilities {
    /// The template's tool-call format. It is `None` if no prompt asks for it, or if it has no parser.
    pub call_format: Option<CallFormat>,
    /// A call in that format for our own prompt to show, if the template writes calls but has no prompt for tools.
    pub example_call: Option<String>,
    pub tools: ToolCapabilities,
    /// The roles of the messages whose `name` the template shows.
    pub named_roles: Vec<Role>,
    pub reasoning_tags: ReasoningTags,
    /// Whether the template mentions the reasoning tags.
    pub has_reasoning: bool,
    /// Whether the template's switch for reasoning is called `thinking`, and not `enable_thinking`.
    pub has_thinking_switch: bool,
    /// Whether the model reasons even when its template is told not to, as GLM-5.3 and gpt-oss do.
    pub always_reasons: bool,
    /// Whether the template shows a system message at the start of a conversation.
    pub supports_system_message: bool,
    /// Whether the template shows that message only as part of a last message that is the user's, as Mistral Nemo's does.
    pub shows_system_message_only_last: bool,
    /// Whether the template shows later system messages, each in its place.
    pub supports_later_system_messages: bool,
    /// The reasoning efforts that the template names, lowest first.
    efforts: Vec<Effort>,
    /// Whether an effort that the template does not name renders differently from all that it names.
    has_unnamed_effort: bool,
}

/// Whether a conversation with these roles renders with every message's text, in order.
fn shows_in_order(render: impl Fn(Value) -> Result<String>, roles: &[&str]) -> bool {
    let marker = |index: usize| format!("#{index}#");
    let messages = roles.iter().enumerate().map(|(index, role)| json!({"role": role, "content": marker(index)}));
    let Ok(text) = render(json!({"messages": Vec::from_iter(messages), "add_generation_prompt": true})) else {
        return false;
    };
    let offsets: Option<Vec<usize>> = (0..roles.len()).map(|index| text.find(&marker(index))).collect();
    offsets.is_some_and(|offsets| offsets.is_sorted())
}

/// Whether the `name` of a message in this role is rendered.
fn shows_name(render: impl Fn(Value) -> Result<String>, role: Role) -> bool {
    let marker = |role: Role| format!("#{}#", role.name());
    let message = |role: Role| json!({"role": role.name(), "name": marker(role), "content": "?"});
    let mut messages = vec![message(Role::User), message(Role::Assistant), message(Role::User)];
    match role {
        Role::System => messages.insert(0, message(role)),
        Role::Tool => messages.insert(2, message(role)),
        Role::User | Role::Assistant => {}
    }
    render(json!({"messages": messages})).is_ok_and(|text| text.contains(&marker(role)))
}

/// The efforts that a template's source has as string literals, lowest first, if it reads `reasoning_effort` at all.
fn named_efforts(source: &str) -> Vec<Effort> {
    if !source.contains("reasoning_effort") {
        return Vec::new();
    }
    let is_named = |level: &Effort| ['\'', '"'].iter().any(|quote| source.contains(&format!("{quote}{level}{quote}")));
    Effort::ALL.into_iter().filter(|&level| level != Effort::None).filter(is_named).collect()
}

impl Capabilities {
    /// Detects the capabilities of the template with this source, which `render_template` renders.
    pub fn of(render_template: impl Fn(&Map<String, Value>) -> Result<String>, source: &str) -> Self {
        let render = |mut variables: Value| {
            variables["bos_token"] = "".into();
            variables["eos_token"] = "".into();
            let mut variables = variables.as_object().expect("it is written as one").clone();
            variables.entry("tools").or_insert(Value::Null);
            render_template(&variables)
        };
        let tools = ToolCapabilities::of(render, source);
        let reasoning_tags = ReasoningTags::of(source);
        let is_harmony = reasoning_tags.is_harmony();
        let call_format = if is_harmony {
            Some(CallFormat::HARMONY).filter(|_| tools.shows_calls)
        } else if tools.shows_calls {
            detect_call_format(&tools.round_trip, "#value#")
        } else {
            plain_tools::requested_format(&tools.round_trip)
        };
        let needs_example = !tools.shows_tools && tools.shows_calls && tools.shows_results;
        let example_call = call_format
            .filter(|_| needs_example)
            .and_then(|format| plain_tools::example_call(&tools.round_trip, format));

        let question = json!([{"role": "user", "content": "?"}]);
        // gpt-oss's template prints any effort that it is given, but the model knows only three.
        let efforts = if is_harmony { vec![Effort::Low, Effort::Medium, Effort::High] } else { named_efforts(source) };
        let with_effort = |level: Effort| {
            render(json!({"messages": question, "enable_thinking": true, "reasoning_effort": level.to_string()})).ok()
        };
        let with_lowest_effort = efforts.first().filter(|_| !is_harmony).and_then(|_| with_effort(Effort::Minimal));
        let has_unnamed_effort =
            with_lowest_effort.is_some() && efforts.iter().all(|&level| with_effort(level) != with_lowest_effort);

        let [with_thinking, without_thinking] = [true, false].map(|is_on| {
            let switch = if source.contains("enable_thinking") { "enable_thinking" } else { "thinking" };
            render(json!({"messages": question, switch: is_on, "add_generation_prompt": true})).ok()
        });
        let roles = [Role::System, Role::User, Role::Assistant, Role::Tool];
        let with_later_system_messages = ["system", "user", "system", "assistant", "system", "user", "system"];
        let answered = [("system", "#system#"), ("user", "?"), ("assistant", "!")];
        let answered = answered.map(|(role, content)| json!({"role": role, "content": content}));
        let shows_system_message = shows_in_order(render, &["system", "user"]);
        Self {
            call_format: call_format.filter(|_| tools.shows_tools || example_call.is_some()),
            example_call,
            tools,
            named_roles: roles.into_iter().filter(|&role| shows_name(render, role)).collect(),
            reasoning_tags,
            has_reasoning: source.contains(reasoning_tags.open) || source.contains(reasoning_tags.close),
            has_thinking_switch: !source.contains("enable_thinking") && with_thinking != without_thinking,
            always_reasons: is_harmony
                || without_thinking.is_some_and(|text| text.trim_end().ends_with(reasoning_tags.open)),
            supports_system_message: shows_system_message || !shows_in_order(render, &["user"]),
            shows_system_message_only_last: shows_system_message
                && render(json!({"messages": answered})).is_ok_and(|text| !text.contains("#system#")),
            supports_later_system_messages: shows_in_order(render, &with_later_system_messages),
            efforts,
            has_unnamed_effort,
        }
    }

    /// The effort to pass for `wanted`: the nearest that the template names, or the higher of two that are equally
    /// near. An effort below all of those is passed as it is, if the template has an unnamed one.
    pub fn nearest(&self, wanted: Effort) -> Effort {
        let distance = |level: &&Effort| (**level as usize).abs_diff(wanted as usize);
        let nearest = self.efforts.iter().rev().min_by_key(distance);
        nearest.copied().filter(|_| !(self.has_unnamed_effort && wanted < self.efforts[0])).unwrap_or(wanted)
    }
}
