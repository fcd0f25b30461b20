//! `tensorweld serve`.
mod offer;
mod sharing;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tensorweld::{Effort, GenerateOptions};
use tensorweld_server::{Keys, ModelSpec, Server, Settings};

use self::offer::Offer;
use super::keys::KeyArgs;
use super::model::{ModelArgs, Source, size};
use super::run::parse_variable;
use super::sampling::{SamplingArgs, token_limit};
use super::{log, streams};

const MIN_REQUEST_MEMORY: u64 = 1 << 20;

/// Serve a model over HTTP, to clients of OpenAI's and Anthropic's APIs
#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    pub source: Source,
    /// A further model, which requests choose by the name of its file or folder, or by its hub id; may be repeated.
    /// Models are loaded on demand, and share one memory budget
    #[arg(long, value_name = "MODEL")]
    also: Vec<PathBuf>,
    /// The address to listen on; one that other machines can reach needs a key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; with 0, the system picks one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The model's id in requests, replies and lists; repeat it for aliases [default: the model's name]
    #[arg(long, value_name = "ID")]
    name: Vec<String>,
    /// Most replies that run at once, with continuous batching [default: 8 to 256, by the device and its memory]
    #[arg(long, value_name = "N")]
    parallel: Option<usize>,
    /// Most replies that wait in the queue; further requests get 429 [default: 256]
    #[arg(long, value_name = "N")]
    queue: Option<usize>,
    #[command(flatten)]
    pub keys: KeyArgs,
    /// Let all keys use one prefix cache; each can then tell which texts the others have sent
    #[arg(long)]
    share_cache: bool,
    /// Serve other machines, or a proxy, without a key
    #[arg(long)]
    allow_no_key: bool,
    /// A name that the Host header may have besides localhost and addresses, such as a proxy's; * allows all. It needs
    /// a key
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// The origin of a web page that may call the server, besides those on loopback; * allows all
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// Most tokens in a reply whose request gives no limit [default: as many as fit]
    #[arg(short = 'n', long, aliases = ["predict", "n-predict"], value_name = "N", value_parser = token_limit, allow_negative_numbers = true)]
    max_tokens: Option<usize>,
    /// How hard to think if a request does not say: none, minimal, low, medium, high, xhigh or max
    #[arg(long, value_name = "LEVEL")]
    effort: Option<Effort>,
    /// Close the reasoning after this many tokens, unless a request has its own budget
    #[arg(long, value_name = "N")]
    thinking_budget: Option<usize>,
    /// Set a variable of the chat template; the value is JSON, or else text
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    template_var: Vec<(String, Value)>,
    /// Let opening system messages and template variables spell special tokens; unsafe if they hold text from others
    #[arg(long)]
    parse_special: bool,
    /// The largest request body
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = size)]
    max_body: u64,
    /// Memory for all requests' bodies and unsent replies together [default: 1GiB, or 16 times --max-body]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    request_memory: Option<u64>,
    /// The longest that a stream stays silent
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    keep_alive: Duration,
    /// How long requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub drain: Duration,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    pub model: ModelArgs,
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.0..=86_400.0).contains(seconds));
    Ok(Duration::from_secs_f64(seconds.context("expected a number of seconds, up to a day")?))
}

impl Serve {
    pub fn execute(self) -> Result<()> {
        let mut keys = Keys::default();
        for key in self.keys.read()? {
            keys.add(&key)?;
        }
        let models = self.models()?;
        let mut defaults = GenerateOptions::default();
        defaults.seed = self.sampling.seed;
        defaults.max_tokens = self.max_tokens;
        defaults.thinking_budget = self.thinking_budget;

        let request_memory = self.request_memory.unwrap_or(self.max_body.saturating_mul(16).max(1 << 30));
        ensure!(request_memory >= MIN_REQUEST_MEMORY, "--request-memory must be at least 1MiB");
        let settings = Settings {
            host: self.host,
            port: self.port,
            keys,
            shares_cache: self.share_cache,
            allows_no_key: self.allow_no_key,
            hosts: self.allow_host,
            origins: self.allow_origin,
            defaults,
            effort: self.effort,
            variables: self.template_var.into_iter().collect(),
            parses_special_tokens: self.parse_special,
            keep_alive: self.keep_alive.max(Duration::from_millis(10)),
            drain: self.drain,
            body_bytes: self.max_body.try_into().unwrap_or(usize::MAX),
            request_bytes: request_memory.try_into().unwrap_or(usize::MAX),
        };
        let server = Server::bind(settings, models)?;
        log::never_block().context("cannot start the log's thread")?;
        Ok(server.run()?)
    }

    /// Opens and checks every model, downloading those that are not cached.
    fn models(&self) -> Result<Vec<ModelSpec>> {
        ensure!(
            self.also.is_empty() || self.model.cluster.is_none(),
            "--also cannot be used in a cluster, which holds one model"
        );
        let file = self.model.open(&self.source)?;
        let mut options = self.model.options()?;
        options.parallel = self.parallel;
        options.queue = self.queue;
        options.adapters = std::mem::take(&mut options.lora);
        let first = Offer {
            names: if self.name.is_empty() { vec![self.source.name()] } else { self.name.clone() },
            file,
            template: self
                .model
                .chat_template
                .as_deref()
                .filter(|_| !self.also.is_empty())
                .map(streams::read_text)
                .transpose()?,
            options: options.clone(),
        };
        if self.also.is_empty() {
            return Ok(vec![offer::alone(first, &self.sampling)?]);
        }
        // These files were made for the first model.
        options.drafter = None;
        options.projector = None;
        options.adapters.clear();
        let mut offers = vec![first];
        for source in self.also.iter().cloned().map(Source::from) {
            offers.push(Offer {
                names: vec![source.name()],
                file: source.open()?,
                template: None,
                options: options.clone(),
            });
        }
        offer::together(offers, &self.sampling)
    }
}
