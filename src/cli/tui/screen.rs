//! Draws a server's status.

use std::collections::VecDeque;

use anyhow::Result;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, LineGauge, Row, Sparkline, Table};
use serde_json::Value;

/// The number of readings that the charts keep, which is more than any terminal is wide.
const MAX_SAMPLES: usize = 512;

pub struct Screen {
    url: String,
    status: Value,
    /// Why the status is stale.
    failure: Option<String>,
    /// Tokens a second, oldest first.
    rates: VecDeque<Tokens>,
}

/// A count or a rate of tokens, in each phase of generation.
#[derive(Clone, Copy)]
struct Tokens {
    prefill: f64,
    decode: f64,
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(0.0)
}

/// A string from the server, without control characters, which could steer the terminal.
fn printable(value: &Value) -> String {
    value.as_str().unwrap_or("-").replace(char::is_control, "?")
}

/// The tokens that were prefilled and decoded so far. A prompt counts as the model gets through it, not when it starts.
fn totals(status: &Value) -> Tokens {
    let started = status["active"].as_array().into_iter().flatten().filter(|request| request["state"] == "prefill");
    let uncomputed: f64 =
        started.map(|request| number(&request["prompt_tokens"]) - number(&request["read_tokens"])).sum();
    let engine = &status["engine"];
    Tokens {
        prefill: number(&engine["prompt_tokens"]) - number(&engine["cached_tokens"]) - uncomputed,
        decode: number(&engine["generated_tokens"]),
    }
}

impl Screen {
    pub fn new(url: &str, status: Value) -> Self {
        Self { url: url.to_owned(), status, failure: None, rates: VecDeque::new() }
    }

    pub fn update(&mut self, status: Result<Value>) {
        self.failure = status.as_ref().err().map(|why| format!("{why:#}"));
        let Ok(status) = status else { return };
        let seconds = number(&status["uptime_seconds"]) - number(&self.status["uptime_seconds"]);
        let before = totals(&self.status);
        let now = totals(&status);
        // After a restart, time and counters have gone back.
        let rate = |tokens: f64| if seconds > 0.0 { tokens.max(0.0) / seconds } else { 0.0 };
        self.rates.push_back(Tokens {
            prefill: rate(now.prefill - before.prefill),
            decode: rate(now.decode - before.decode),
        });
        self.rates.drain(..self.rates.len().saturating_sub(MAX_SAMPLES));
        self.status = status;
    }

    pub fn draw(&self, frame: &mut Frame) {
        let [heading, charts, gauges, requests] =
            Layout::vertical([Length(1), Length(7), Length(5), Fill(1)]).areas(frame.area());
        frame.render_widget(self.heading(), heading);
        let [prefill, decode] = Layout::horizontal([Fill(1); 2]).areas(charts);
        self.draw_chart(frame, prefill, "prefill", |rates| rates.prefill);
        self.draw_chart(frame, decode, "decode", |rates| rates.decode);
        self.draw_gauges(frame, gauges);
        frame.render_widget(self.requests(), requests);
    }

    fn draw_chart(&self, frame: &mut Frame, area: Rect, title: &str, rate: fn(&Tokens) -> f64) {
        let columns = usize::from(area.width).saturating_sub(2);
        let shown = self.rates.iter().skip(self.rates.len().saturating_sub(columns));
        let title = format!(" {title} {:.1} tok/s ", self.rates.back().map_or(0.0, rate));
        let chart = Sparkline::default().data(shown.map(|rates| (rate(rates) * 100.0) as u64)).cyan();
        frame.render_widget(chart.block(Block::bordered().title(title)), area);
    }

    fn heading(&self) -> Line<'_> {
        let status = &self.status;
        let minutes = number(&status["uptime_seconds"]) as u64 / 60;
        let state = printable(&status["status"]);
        let state = if state == "ok" { state.green() } else { state.yellow() };
        let about = format!(
            "  {}  context {}  up {}h{:02}m",
            printable(&status["device"]),
            number(&status["context_length"]),
            minutes / 60,
            minutes % 60
        );
        match &self.failure {
            Some(why) => why.as_str().red().into(),
            None => Line::from(vec![printable(&status["model"]).bold(), " ".into(), state, about.into()]),
        }
    }

    fn draw_gauges(&self, frame: &mut Frame, area: Rect) {
        let gauges = [
            ("running", "running", "parallel"),
            ("waiting", "waiting", "queue"),
            ("cache use", "cache_tokens", "cache_capacity"),
            ("cache hits", "cached_tokens", "prompt_tokens"),
            ("drafts right", "accepted_tokens", "drafted_tokens"),
        ];
        for ((title, part, whole), area) in gauges.into_iter().zip(area.rows()) {
            let [part, whole] = [part, whole].map(|key| number(&self.status["engine"][key]));
            let ratio = if whole > 0.0 { (part / whole).clamp(0.0, 1.0) } else { 0.0 };
            let label = format!(" {title:<13}{:>24} {:>4.0}%", format!("{part} of {whole}"), 100.0 * ratio);
            let gauge = LineGauge::default().label(label).ratio(ratio).filled_symbol("━");
            frame.render_widget(gauge.filled_style(Color::Cyan).unfilled_style(Color::DarkGray), area);
        }
    }

    fn requests(&self) -> Table<'_> {
        let row = |request: &Value| {
            let [prompt, read] = ["prompt_tokens", "read_tokens"].map(|key| number(&request[key]));
            let seconds = |key: &str| request[key].as_f64().map(|seconds| format!("{seconds:.1}s")).unwrap_or_default();
            let state = match (printable(&request["state"]), request["status"].as_u64()) {
                (state, _) if state == "prefill" => format!("prefill {:.0}%", 100.0 * read / prompt),
                (state, Some(status @ 400..)) => format!("{state} {status}"),
                (state, _) => state,
            };
            let [id, cached, generated] =
                ["id", "cached_tokens", "generated_tokens"].map(|key| number(&request[key]).to_string());
            let route = printable(&request["route"]).replace("/v1/", "");
            Row::new([
                id,
                route,
                state,
                prompt.to_string(),
                cached,
                generated,
                seconds("first_token_seconds"),
                seconds("seconds"),
            ])
        };
        let list = |key: &str| self.status[key].as_array().into_iter().flatten();
        let rows = list("active").map(row).chain(list("recent").map(|request| row(request).dim()));
        Table::new(rows, [Length(6), Fill(1), Length(12), Length(7), Length(7), Length(6), Length(7), Length(7)])
            .header(Row::new(["id", "route", "state", "prompt", "cached", "reply", "first", "time"]).bold())
            .block(Block::bordered().title(" requests ").title_bottom(format!(" {}  q quits ", self.url)))
    }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use serde_json::json;

    use super::*;

    fn text(screen: &Screen, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| screen.draw(frame)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn rates_come_from_two_readings_and_any_size_of_terminal_works() {
        let reading = |seconds: u32, read: u32, generated: u32| {
            json!({
                "model": "a\u{1b}b", "status": "ok", "uptime_seconds": seconds,
                "engine": {"prompt_tokens": 1000, "cached_tokens": 250, "generated_tokens": generated},
                "active": [{"id": 7, "route": "/v1/messages", "state": "prefill", "prompt_tokens": 1000, "read_tokens": read}],
            })
        };
        let mut screen = Screen::new("here", reading(10, 250, 5));
        screen.update(Ok(reading(12, 600, 30)));
        let shown = text(&screen, 100, 24);
        for part in ["a?b ok", "prefill 175.0 tok/s", "decode 12.5 tok/s", "250 of 1000   25%", "prefill 60%"] {
            assert!(shown.contains(part), "{part} is not in\n{shown}");
        }
        screen.update(Err(anyhow::anyhow!("gone")));
        let [_, small, large] = [(4, 1), (10, 13), (300, 90)].map(|(width, height)| text(&screen, width, height));
        assert!(small.contains("gone") && large.contains("gone"));
    }
}
