//! Detects how a template shows tools, calls and results, by rendering a trial call and its result.

use serde_json::{Value, json};

use crate::tags::KIMI_ARGUMENTS;
use crate::{Error, Result};

/// The form in which a template takes calls and results. The default is the one that `transformers` documents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct CallForm {
    /// Whether ids are nine letters or digits, as Mistral's templates demand.
    pub has_short_ids: bool,
    /// Whether ids are `functions.NAME:N`. Kimi's templates print a call's id in place of its name.
    pub has_numbered_ids: bool,
    /// Whether arguments are JSON text, and not an object.
    pub has_text_arguments: bool,
    /// Whether a result has the `name` of its tool.
    pub has_named_results: bool,
    /// Whether calls without text have the content `None`, since the template would write an empty reply for `""`.
    pub has_null_content: bool,
}

/// What a template does with tools.
#[derive(Debug)]
pub(super) struct ToolCapabilities {
    pub form: CallForm,
    /// Whether the template has a prompt of its own that describes the tools.
    pub shows_tools: bool,
    /// Whether the template shows the calls of an earlier reply.
    pub shows_calls: bool,
    /// Whether the template shows a tool's result.
    pub shows_results: bool,
    /// Whether the template shows all the calls of one message.
    pub shows_parallel_calls: bool,
    /// Whether the template numbers the calls of each message from 0, whatever their ids say.
    pub restarts_call_numbers: bool,
    /// Whether the template shows a result that follows no call.
    pub shows_stray_results: bool,
    /// Whether the template refuses calls that come with both text and reasoning, as gpt-oss's does.
    pub refuses_text_with_reasoning: bool,
    /// Whether the template silently loses something unless the user speaks first, as when it puts the tools into that
    /// message.
    pub needs_user_first: bool,
    /// A rendered conversation with a tool, a call and its result. It is empty if that does not render.
    pub round_trip: String,
    /// The error that prevents the use of tools, if the template is written for them and fails on the trial.
    pub failure: Option<Error>,
}

impl ToolCapabilities {
    /// Detects the capabilities of the template with this source, which `render` renders with the given variables.
    pub fn of(render: impl Fn(Value) -> Result<String>, source: &str) -> Self {
        let render = |messages: &[Value]| {
            let key = json!({"type": "string", "description": "A key."});
            let parameters = json!({"type": "object", "properties": {"key": key}, "required": ["key"]});
            let function = json!({"name": "probe", "description": "#purpose#", "parameters": parameters});
            let tools = json!([{"type": "function", "function": function}]);
            render(json!({"tools": tools, "messages": messages, "add_generation_prompt": true}))
        };
        let shows = |messages: &[Value], marks: &[&str]| {
            render(messages).is_ok_and(|text| marks.iter().all(|mark| text.contains(mark)))
        };
        let user = || json!({"role": "user", "content": "?"});
        let round_trip = |form: CallForm| [user(), form.calls(&["#value#"]), form.result(0)];

        // Choose the plainest of the forms in which the template loses the least.
        let forms = (0..8).map(|bits| CallForm {
            has_short_ids: bits & 1 != 0,
            has_numbered_ids: source.contains(KIMI_ARGUMENTS),
            has_text_arguments: bits & 2 != 0,
            has_named_results: bits & 4 != 0,
            has_null_content: false,
        });
        let losses = |&form: &CallForm| match render(&round_trip(form)) {
            Ok(text) => ["#value#", "#result0#"].iter().filter(|&mark| !text.contains(mark)).count(),
            Err(_) => usize::MAX,
        };
        let mut form = forms.min_by_key(losses).unwrap_or_default();
        // A template that prints a result's name would otherwise leave a gap.
        let named = CallForm { has_named_results: true, ..form };
        let [text, named_text] = [form, named].map(|form| render(&round_trip(form)));
        let names_speakers = shows(&[json!({"role": "user", "name": "#name#", "content": "?"})], &["#name#"]);
        form.has_named_results |=
            text.as_ref().ok() != named_text.as_ref().ok() && named_text.is_ok() && !names_speakers;

        let text = if form.has_named_results { named_text } else { text };
        let is_shown = |mark: &str| text.as_ref().is_ok_and(|text| text.contains(mark));
        let marks = Vec::from_iter(["#purpose#", "#value#", "#result0#"].into_iter().filter(|mark| is_shown(mark)));
        let with_null = round_trip(CallForm { has_null_content: true, ..form });
        let is_shorter = matches!((render(&with_null), &text), (Ok(short), Ok(long)) if short.len() < long.len());
        form.has_null_content = is_shorter && is_shown("#value#") && shows(&with_null, &marks);

        let mut two_rounds = [&round_trip(form)[..], &[form.calls(&["#other#"]), form.result(1)]].concat();
        two_rounds[3]["tool_calls"][0]["id"] = form.id(1).into();
        let parallel = [user(), form.calls(&["#value#", "#other#"]), form.result(0), form.result(1)];
        let unasked = [form.calls(&["#value#"]), form.result(0)];
        let mut with_both = round_trip(form);
        for field in ["content", "thinking", "reasoning_content"] {
            with_both[1][field] = "?".into();
        }
        let asked = render(&[user()]);
        Self {
            form,
            shows_tools: asked.as_ref().is_ok_and(|text| text.contains("#purpose#")),
            shows_calls: is_shown("#value#"),
            shows_results: is_shown("#result0#"),
            shows_parallel_calls: shows(&parallel, &["#value#", "#other#"]),
            restarts_call_numbers: form.has_numbered_ids && !shows(&two_rounds, &[&(form.id(1) + KIMI_ARGUMENTS)]),
            shows_stray_results: shows(&[user(), form.result(0)], &["#result0#"]),
            refuses_text_with_reasoning: text.is_ok() && render(&with_both).is_err(),
            needs_user_first: render(&unasked).is_ok() && !shows(&unasked, &marks),
            round_trip: text.as_ref().cloned().unwrap_or_default(),
            failure: asked.and(text).err().filter(|_| source.contains("tool_calls")),
        }
    }
}

impl CallForm {
    /// A message with a call for each of these values.
    fn calls(self, values: &[&str]) -> Value {
        let call = |(index, value)| {
            let arguments = json!({"key": value});
            let arguments = if self.has_text_arguments { arguments.to_string().into() } else { arguments };
            json!({"id": self.id(index), "type": "function", "function": {"name": "probe", "arguments": arguments}})
        };
        let calls = Vec::from_iter(values.iter().enumerate().map(call));
        json!({"role": "assistant", "content": (!self.has_null_content).then_some(""), "tool_calls": calls})
    }

    fn result(self, index: usize) -> Value {
        let mut result = json!({"role": "tool", "tool_call_id": self.id(index), "content": format!("#result{index}#")});
        if self.has_named_results {
            result["name"] = "probe".into();
        }
        result
    }

    fn id(self, index: usize) -> String {
        let prefix = match self {
            Self { has_numbered_ids: true, .. } => "functions.probe:",
            Self { has_short_ids: true, .. } => "call0000",
            _ => "call_0000000",
        };
        format!("{prefix}{index}")
    }
}
