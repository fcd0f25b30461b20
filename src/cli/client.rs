//! Asks a running server about itself.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::keys::KeyArgs;

#[derive(clap::Args)]
pub struct ClientArgs {
    /// Where the server listens
    #[arg(long, default_value = "http://127.0.0.1:8080", value_parser = base_url)]
    pub url: String,
    #[command(flatten)]
    keys: KeyArgs,
}

/// Normalises a server's URL, dropping the `/v1` that clients' settings have.
fn base_url(text: &str) -> Result<String> {
    let base = text.trim().trim_end_matches('/').trim_end_matches("/v1");
    let url = if base.contains("://") { base.to_owned() } else { format!("http://{base}") };
    url.parse::<ureq::http::Uri>().context("expected an address such as http://127.0.0.1:8080")?;
    Ok(url)
}

pub struct Client {
    agent: ureq::Agent,
    pub url: String,
    key: Option<String>,
}

impl ClientArgs {
    pub fn connect(&self) -> Result<Client> {
        let config =
            ureq::Agent::config_builder().timeout_global(Some(Duration::from_secs(2))).max_redirects(0).proxy(None);
        Ok(Client { agent: config.build().into(), url: self.url.clone(), key: self.keys.read()?.into_iter().next() })
    }
}

impl Client {
    /// Fetches the object at `/status`.
    pub fn status(&self) -> Result<Value> {
        let Self { agent, url, key } = self;
        if !url.starts_with("http://") {
            bail!("cannot ask {url}: give the server's own http:// address, not its proxy's");
        }
        let mut request = agent.get(format!("{url}/status"));
        if let Some(key) = key {
            request = request.header("x-api-key", key.trim());
        }
        match request.call().and_then(|response| response.into_body().read_to_vec()) {
            Ok(body) => serde_json::from_slice(&body).with_context(|| format!("{url} is not a tensorweld server")),
            Err(ureq::Error::StatusCode(401)) => {
                bail!("{url} wants its API key; give --api-key-file or TENSORWELD_API_KEY")
            }
            Err(why) => bail!("no tensorweld server answers at {url}: {why}"),
        }
    }
}
