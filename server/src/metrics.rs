//! Prometheus metrics.

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tensorweld_runtime::Status;

/// What the server counts itself. The model counts the rest.
pub struct Metrics {
    requests: Family<[(&'static str, String); 2], Counter>,
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    pub queued: Histogram,
    pub duration: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let histogram_from = |first_bucket| Histogram::new(exponential_buckets(first_bucket, 2.0, 18));
        Self {
            requests: Family::default(),
            first_token: histogram_from(0.005),
            between_tokens: histogram_from(0.0005),
            queued: histogram_from(0.005),
            duration: histogram_from(0.01),
        }
    }
}

impl Metrics {
    /// Counts a request that has ended.
    pub fn count(&self, route: &str, status: u16) {
        self.requests.get_or_create(&[("route", route.to_owned()), ("status", status.to_string())]).inc();
    }

    /// Renders these metrics and the model's in the OpenMetrics text format.
    pub fn encode(&self, status: &Status) -> String {
        let mut registry = Registry::with_prefix("tensorweld");
        registry.register("requests", "Requests that have ended; status 499 if the client left", self.requests.clone());
        for (name, help, histogram) in [
            ("time_to_first_token_seconds", "From a request's arrival to its first token", &self.first_token),
            ("time_between_tokens_seconds", "From one token of a reply to the next", &self.between_tokens),
            ("queue_time_seconds", "From a request's arrival until the model starts on it", &self.queued),
            ("request_duration_seconds", "From a generating request's arrival to its end", &self.duration),
        ] {
            registry.register(name, help, histogram.clone());
        }
        for (name, help, value) in [
            ("requests_running", "Replies in the running batch", status.running),
            ("requests_waiting", "Replies in the queue", status.waiting),
            ("queue_capacity", "The most that may wait", status.queue),
            ("cache_used_tokens", "KV cache tokens that replies and cached prefixes hold", status.cache_tokens),
            ("cache_capacity_tokens", "KV cache tokens that the memory budget has room for", status.cache_capacity),
        ] {
            registry.register(name, help, ConstGauge::new(value as f64));
        }
        for (name, help, value) in [
            ("prompt_tokens", "Tokens in prompts", status.prompt_tokens),
            ("cached_tokens", "Tokens of prompts that the prefix cache had", status.cached_tokens),
            ("generated_tokens", "Tokens in replies", status.generated_tokens),
            ("drafted_tokens", "Draft tokens that were proposed", status.drafted_tokens),
            ("accepted_tokens", "Draft tokens that were accepted", status.accepted_tokens),
        ] {
            registry.register(name, help, ConstCounter::new(value));
        }
        let mut text = String::new();
        encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}
