//! `tensorweld settings`.
use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::client::ClientArgs;
use super::streams;

/// Print the settings that point a coding agent at a running server
#[derive(clap::Args)]
pub struct Settings {
    /// Whose settings [default: everybody's]
    agent: Option<Agent>,
    #[command(flatten)]
    client: ClientArgs,
    /// The context window; with it, the server is not asked
    #[arg(long, value_name = "N")]
    context: Option<u64>,
    /// The model's id [default: the server's]
    #[arg(long, value_name = "ID")]
    name: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Agent {
    #[value(alias = "claude")]
    ClaudeCode,
    Codex,
    Opencode,
    /// OpenAI's SDKs, and agents that read their variables
    Openai,
    Cursor,
}

/// A shell expression for the API key, which is never printed. Clients insist on one even where the server has none.
const KEY: &str = "\"${TENSORWELD_API_KEY:-none}\"";

impl Settings {
    pub fn execute(self) -> Result<()> {
        let status = if self.context.is_some() { Value::Null } else { self.client.connect()?.status()? };
        let name = self.name.as_deref().or(status["model"].as_str()).unwrap_or("tensorweld");
        let model = status["models"].as_array().into_iter().flatten().find(|model| model["id"] == name);
        let context = self.context.or(model.unwrap_or(&status)["context_length"].as_u64());
        let context = context.context("the server is still loading its model")?;
        let agents = self.agent.as_ref().map_or(clap::ValueEnum::value_variants(), std::slice::from_ref);
        let sections = agents.iter().map(|agent| agent.settings(&self.client.url, name, context));
        streams::print_line(sections.collect::<Result<Vec<_>>>()?.join("\n\n"))
    }
}

impl Agent {
    fn settings(self, url: &str, name: &str, context: u64) -> Result<String> {
        // Agents keep this much of the window free for a reply.
        let output = (context / 4).min(32_000);
        let v1 = format!("{url}/v1");
        let shell_url = shlex::try_quote(url)?;
        let shell_v1 = shlex::try_quote(&v1)?;
        let shell_name = shlex::try_quote(name)?;
        Ok(match self {
            Self::ClaudeCode => format!(
                "# Claude Code: run these lines in the shell that starts it.
export ANTHROPIC_BASE_URL={shell_url}
export ANTHROPIC_AUTH_TOKEN={KEY}
export ANTHROPIC_MODEL={shell_name}
export ANTHROPIC_DEFAULT_OPUS_MODEL={shell_name}
export ANTHROPIC_DEFAULT_SONNET_MODEL={shell_name}
export ANTHROPIC_DEFAULT_HAIKU_MODEL={shell_name}
export CLAUDE_CODE_MAX_CONTEXT_TOKENS={context}
export CLAUDE_CODE_MAX_OUTPUT_TOKENS={output}
export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
export API_TIMEOUT_MS=3600000"
            ),
            Self::Codex => format!(
                "# Codex: put this at the top of ~/.codex/config.toml, and set TENSORWELD_API_KEY (to anything, if there is no key).
model = {}
model_provider = \"tensorweld\"
model_context_window = {context}
model_auto_compact_token_limit = {}

[model_providers.tensorweld]
name = \"tensorweld\"
base_url = {}
wire_api = \"responses\"
env_key = \"TENSORWELD_API_KEY\"",
                json!(name),
                context - output,
                json!(v1),
            ),
            Self::Opencode => {
                let provider = json!({
                    "npm": "@ai-sdk/openai-compatible",
                    "options": {"baseURL": v1, "apiKey": "{env:TENSORWELD_API_KEY}"},
                    "models": {name: {"limit": {"context": context, "output": output}}},
                });
                let config = json!({"model": format!("tensorweld/{name}"), "provider": {"tensorweld": provider}});
                format!("// OpenCode: put this in opencode.jsonc.\n{config:#}")
            }
            Self::Openai => format!(
                "# OpenAI's SDKs, and agents that read their variables. The context window is {context} tokens.
export OPENAI_BASE_URL={shell_v1}
export OPENAI_API_KEY={KEY}
export OPENAI_MODEL={shell_name}"
            ),
            Self::Cursor => format!(
                "# Cursor calls from its vendor's servers, so it needs a public HTTPS address and a key: see docs/operating.md.
# In its model settings, give that address with /v1 as OpenAI's base URL, and add the model {}.
# The context window is {context} tokens.",
                json!(name)
            ),
        })
    }
}
