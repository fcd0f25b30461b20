//! Requests to the hub, which are tried again after a stall, a broken connection or a busy server.

use std::io::{self, Read};
use std::ops::Range;
use std::thread;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::environment;
use crate::outcome::Outcome;

/// Tries in a row that bring no new byte.
const MAX_TRIES: u32 = 5;
/// The wait after the first of them. It doubles with each.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
/// The longest wait that a server may ask for. The hub's rate limits last five minutes.
const MAX_WAIT: Duration = Duration::from_secs(600);
/// The most bytes in one request. The hub does not serve the largest files whole.
const MAX_RANGE_BYTES: u64 = 4 << 30;
/// The longest answer in JSON.
const MAX_JSON_BYTES: u64 = 64 << 20;

pub(crate) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    max_tries: u32,
}

/// Why one try failed, as a clause.
enum Failure {
    Lasting(String),
    /// Another try may do, after the wait that the server asked for, if it did.
    Passing(String, Option<Duration>),
}

impl Client {
    /// Fails if the network must not be used.
    pub fn new() -> Outcome<Self> {
        if environment::is_offline() {
            return Err("not all of it is in the cache, while HF_HUB_OFFLINE is set".into());
        }
        let endpoint = environment::endpoint();
        if !endpoint.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https"))) {
            return Err(format!("HF_ENDPOINT is {endpoint:?}, which is not an http or https URL"));
        }
        let timeout = Some(environment::stall_timeout());
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .user_agent(concat!("tensorweld/", env!("CARGO_PKG_VERSION")))
            // The hub redirects to itself for renamed repositories, and to other hosts for large files.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_write(timeout)
            .timeout_per_read(timeout);
        Ok(Self { agent: config.build().into(), endpoint, token: environment::token(), max_tries: MAX_TRIES })
    }

    /// One that tries nothing twice, for a caller that can do without the answer.
    pub fn impatient(self) -> Self {
        Self { max_tries: 1, ..self }
    }

    /// The JSON at a route, and the query that gives its next page, if it has one.
    pub fn json<T: DeserializeOwned>(&self, route: &str) -> Outcome<(T, Option<String>)> {
        let mut failures = 0;
        let (bytes, next) = loop {
            let answer = self.get(route, None).and_then(|mut response| {
                let bytes = response.body_mut().with_config().limit(MAX_JSON_BYTES).read_to_vec();
                Ok((bytes.map_err(|cause| self.unreachable(cause))?, next_query(&response)))
            });
            match answer {
                Ok(answer) => break answer,
                Err(failure) => self.wait_after(failure, &mut failures)?,
            }
        };
        let unexpected = |cause| format!("{} did not answer as the hub does: {cause}", self.endpoint);
        Ok((serde_json::from_slice(&bytes).map_err(unexpected)?, next))
    }

    /// Gives `take` the bytes in a range of the file at a route, in order, each once. `name` is for messages.
    pub fn read(
        &self,
        route: &str,
        name: &str,
        mut wanted: Range<u64>,
        mut take: impl FnMut(&[u8]) -> Outcome<()>,
    ) -> Outcome<()> {
        let mut failures = 0;
        while !wanted.is_empty() {
            let start = wanted.start;
            let result = self.read_once(route, name, &mut wanted, &mut take);
            if wanted.start > start {
                failures = 0;
            }
            result.or_else(|failure| self.wait_after(failure, &mut failures))?;
        }
        Ok(())
    }

    /// Makes one request, and moves the start of `wanted` past the bytes that it brings.
    fn read_once(
        &self,
        route: &str,
        name: &str,
        wanted: &mut Range<u64>,
        take: &mut impl FnMut(&[u8]) -> Outcome<()>,
    ) -> Result<(), Failure> {
        let asked = wanted.start..wanted.end.min(wanted.start + MAX_RANGE_BYTES);
        let response = self.get(route, Some(&asked))?;
        // A server that knows no ranges sends the whole file.
        let sent = if response.status() == 206 { content_range(&response).unwrap_or(asked) } else { 0..wanted.end };
        if !sent.contains(&wanted.start) {
            return Err(Failure::Lasting(format!("the hub sent another part of {name} than it was asked for")));
        }
        let broken = |at: u64, cause: io::Error| {
            let cause = describe(cause.into());
            Failure::Passing(format!("{name} broke off at byte {at} ({cause}); try again to go on"), None)
        };
        let mut body = response.into_body().into_reader();
        let mut unwanted = (&mut body).take(wanted.start - sent.start);
        io::copy(&mut unwanted, &mut io::sink()).map_err(|cause| broken(wanted.start, cause))?;

        let mut body = body.take(sent.end.min(wanted.end) - wanted.start);
        let mut buffer = vec![0; 128 << 10];
        while body.limit() > 0 {
            let count = body.read(&mut buffer).map_err(|cause| broken(wanted.start, cause))?;
            if count == 0 {
                return Err(broken(wanted.start, io::ErrorKind::UnexpectedEof.into()));
            }
            take(&buffer[..count]).map_err(Failure::Lasting)?;
            wanted.start += count as u64;
        }
        Ok(())
    }

    fn get(&self, route: &str, range: Option<&Range<u64>>) -> Result<Response<Body>, Failure> {
        let mut request = self.agent.get(format!("{}/{route}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        let response = request.call().map_err(|cause| self.unreachable(cause))?;
        let status = response.status();
        let reason = match (status.as_u16(), header(&response, "x-error-code")) {
            (200 | 206, _) => return Ok(response),
            (408 | 429 | 500 | 502..=504, _) => {
                return Err(Failure::Passing(format!("the hub answered {status}"), requested_wait(&response)));
            }
            (_, Some("RevisionNotFound")) => "the repository has no such revision",
            (403, _) | (_, Some("GatedRepo")) => {
                "the hub refused access to it; if it is gated, accept its terms there and set HF_TOKEN"
            }
            // The hub answers alike for a repository that does not exist and for one that is hidden from us.
            (401 | 404, _) => "the hub has no such model; if it is private or gated, set HF_TOKEN",
            _ => &format!("the hub answered {status}"),
        };
        Err(Failure::Lasting(reason.into()))
    }

    fn unreachable(&self, cause: ureq::Error) -> Failure {
        use ureq::Error::{ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
        let may_pass = match &cause {
            // That is how a certificate is refused.
            Io(cause) => cause.kind() != io::ErrorKind::InvalidData,
            other => matches!(other, Timeout(_) | HostNotFound | ConnectionFailed | Protocol(_)),
        };
        let reason = format!("the request to {} failed: {}", self.endpoint, describe(cause));
        if may_pass { Failure::Passing(reason, None) } else { Failure::Lasting(reason) }
    }

    /// Sleeps until the next try, or returns the reason if there is to be none. `failures` counts those in a row.
    fn wait_after(&self, failure: Failure, failures: &mut u32) -> Outcome<()> {
        *failures += 1;
        let (reason, requested) = match failure {
            Failure::Passing(reason, requested) if *failures < self.max_tries => (reason, requested),
            Failure::Passing(reason, _) | Failure::Lasting(reason) => return Err(reason),
        };
        let wait = requested.unwrap_or(FIRST_BACKOFF * (1 << (*failures - 1)));
        if wait > MAX_WAIT {
            return Err(format!("{reason}, and asks for a wait of {} seconds", wait.as_secs()));
        }
        let reason = reason.split(';').next().unwrap_or_default();
        tracing::warn!("{reason}; trying again in {:.1} s", wait.as_secs_f32());
        thread::sleep(wait);
        Ok(())
    }
}

fn describe(cause: ureq::Error) -> String {
    match cause {
        ureq::Error::Timeout(_) => format!("nothing arrived for {} s", environment::stall_timeout().as_secs()),
        ureq::Error::Io(cause) => cause.to_string(),
        other => other.to_string(),
    }
}

fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `Content-Range: bytes 10-19/100`.
fn content_range(response: &Response<Body>) -> Option<Range<u64>> {
    let (range, _) = header(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?)
}

/// From `Retry-After`, in seconds or as a date, or from the hub's `RateLimit: "api";r=0;t=55`.
fn requested_wait(response: &Response<Body>) -> Option<Duration> {
    let reset = || header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    let wait = header(response, "retry-after").or_else(|| reset().filter(|_| response.status() == 429))?;
    let until_date = || httpdate::parse_http_date(wait).ok()?.duration_since(SystemTime::now()).ok();
    wait.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// From `Link: <URL>; rel="next"`. Only the query counts, since a mirror passes on links to the hub itself.
fn next_query(response: &Response<Body>) -> Option<String> {
    let link = header(response, "link")?.split('<').find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('>')?.0.split_once('?')?.1.to_owned())
}
