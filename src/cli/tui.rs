//! `tensorweld tui`.
mod screen;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};

use self::screen::Screen;
use super::client::{Client, ClientArgs};

const REFRESH: Duration = Duration::from_secs(1);

/// Watch a running server: its speed, queue, KV cache, draft acceptance and requests
#[derive(clap::Args)]
pub struct Tui {
    #[command(flatten)]
    client: ClientArgs,
}

impl Tui {
    pub fn execute(self) -> Result<()> {
        let client = self.client.connect()?;
        let screen = Screen::new(&client.url, client.status()?);
        ensure!(io::stdout().is_terminal(), "the console needs a terminal; scripts can read {}/status", client.url);
        let outcome = ratatui::try_init().and_then(|terminal| watch(terminal, &client, screen));
        ratatui::restore();
        outcome.context("cannot use the terminal")
    }
}

/// Redraws the screen until the user quits. A server that goes away is waited for, since its supervisor may be
/// restarting it.
fn watch(mut terminal: DefaultTerminal, client: &Client, mut screen: Screen) -> io::Result<()> {
    let mut next = Instant::now() + REFRESH;
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        if !event::poll(next.saturating_duration_since(Instant::now()))? {
            screen.update(client.status());
            next = Instant::now() + REFRESH;
        } else if let Some(key) = event::read()?.as_key_press_event() {
            let is_interrupt = key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL);
            if is_interrupt || matches!(key.code, KeyCode::Char('q') | KeyCode::Esc) {
                return Ok(());
            }
        }
    }
}
