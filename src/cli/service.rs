//! `tensorweld service`.
mod unit;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::parser::ValueSource;
use clap::{Args, FromArgMatches};

use self::unit::Unit;
use super::output::Files;
use super::serve::Serve;
use super::{keys, streams};

/// Settings that decide where a model and its kernels are found, and so must reach the service. None is a secret.
const INHERITED_VARIABLES: [&str; 8] = [
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "CUDA_VISIBLE_DEVICES",
    "TENSORWELD_CACHE_DIR",
    "TENSORWELD_DEVICE",
    "TENSORWELD_INSTRUCTION_SET",
    "TENSORWELD_LOG",
];

/// Run the server under systemd or launchd, which starts it at boot or login and after a failure
#[derive(Args)]
pub struct Service {
    #[command(subcommand)]
    action: Action,
    /// The program and the leading arguments that start this command, unless that is the present program.
    #[arg(skip)]
    pub launcher: Vec<OsString>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write the unit and start it
    Install {
        #[command(flatten)]
        location: Location,
        /// Only print the unit
        #[arg(long)]
        print: bool,
        /// The model and the flags of `serve`, after those above. Relative paths start from the present folder
        #[arg(required = true, trailing_var_arg = true, value_name = "MODEL [FLAGS]")]
        serve: Vec<String>,
    },
    /// Stop it and remove the unit
    Uninstall(Location),
    /// Show whether it runs; the exit status is not zero unless it does
    Status(Location),
}

#[derive(Args)]
struct Location {
    /// The service's name, to tell several apart
    #[arg(long, default_value = "tensorweld", value_parser = unit_name)]
    unit: String,
    /// Install a service of the whole machine, which needs root; it runs as the user who called sudo
    #[arg(long)]
    system: bool,
    /// The service manager
    #[arg(long, default_value = if cfg!(target_os = "macos") { "launchd" } else { "systemd" })]
    manager: Manager,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Manager {
    Systemd,
    Launchd,
}

fn unit_name(text: &str) -> Result<String> {
    let is_plain =
        text.starts_with(char::is_alphanumeric) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    ensure!(is_plain, "expected letters, digits, and - _ or . between them");
    Ok(text.to_owned())
}

impl Service {
    pub fn execute(self) -> Result<()> {
        match self.action {
            Action::Install { location, print, serve } => {
                let text = location.describe(self.launcher, serve)?;
                if print { streams::print_line(text) } else { location.install(&text) }
            }
            Action::Uninstall(location) => location.uninstall(),
            Action::Status(location) => location.status(),
        }
    }
}

impl Location {
    /// Renders the unit that runs `serve` with these arguments.
    fn describe(&self, mut launcher: Vec<OsString>, arguments: Vec<String>) -> Result<String> {
        let matches =
            Serve::augment_args(clap::Command::new("serve").no_binary_name(true)).try_get_matches_from(&arguments);
        let explain =
            |error: clap::Error| anyhow::anyhow!("{}", error.to_string().trim_start_matches("error: ").trim_end());
        let matches = matches.map_err(explain)?;
        let serve = Serve::from_arg_matches(&matches).map_err(explain)?;
        let key = matches.value_source("api_key");
        ensure!(
            key.is_none() || (key == Some(ValueSource::EnvVariable) && serve.keys.api_key_file.is_some()),
            "a unit can be read by every user, so it cannot hold a key; put the key in a file and give --api-key-file"
        );
        serve.keys.api_key_file.as_deref().map(keys::read_file).transpose()?;

        let text = |path: PathBuf| {
            path.into_os_string().into_string().ok().context("a unit cannot hold a path that is not UTF-8")
        };
        if launcher.is_empty() {
            launcher.push(env::current_exe()?.into());
        }
        let launcher = launcher.into_iter().map(|word| text(word.into())).collect::<Result<Vec<_>>>()?;
        let unit = Unit {
            name: &self.unit,
            command: [launcher, vec!["serve".into()], arguments].concat(),
            folder: text(env::current_dir()?)?,
            variables: INHERITED_VARIABLES.into_iter().filter_map(|name| Some((name, env::var(name).ok()?))).collect(),
            user: env::var("SUDO_USER").ok().filter(|_| self.system),
            // Saving the prefix cache comes after the requests.
            stop_seconds: serve.drain.as_secs() + 120,
        };
        match self.manager {
            Manager::Systemd => unit.systemd(self.system),
            Manager::Launchd => unit.launchd(&text(self.root("Library/Logs")?.join(format!("{}.log", self.unit)))?),
        }
    }

    fn root(&self, folder: &str) -> Result<PathBuf> {
        Ok(if self.system { "/".into() } else { env::home_dir().context("there is no home folder")? }.join(folder))
    }

    fn path(&self) -> Result<PathBuf> {
        let configured = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
        let (folder, extension) = match (self.manager, self.system) {
            (Manager::Systemd, true) => (self.root("etc/systemd/system")?, "service"),
            (Manager::Systemd, false) => {
                (configured.map_or_else(|| self.root(".config"), Ok)?.join("systemd/user"), "service")
            }
            (Manager::Launchd, true) => (self.root("Library/LaunchDaemons")?, "plist"),
            (Manager::Launchd, false) => (self.root("Library/LaunchAgents")?, "plist"),
        };
        Ok(folder.join(format!("{}.{extension}", self.unit)))
    }

    /// The unit's path, if it is there. One that somebody else wrote is left alone.
    fn installed(&self) -> Result<Option<PathBuf>> {
        let path = Some(self.path()?).filter(|path| path.exists());
        if let Some(path) = &path {
            ensure!(
                streams::read_text(path)?.contains(unit::MARK),
                "{} is not tensorweld's; choose another --unit",
                path.display()
            );
        }
        Ok(path)
    }

    fn install(&self, text: &str) -> Result<()> {
        let path = self.path()?;
        let was_installed = self.installed()?.is_some();
        streams::make_folder(path.parent().expect("it is in a folder"))?;
        Files::default().create(&path)?.finish(text.as_bytes())?;
        streams::note(format_args!("wrote {}", path.display()));
        if self.manager == Manager::Launchd {
            if was_installed {
                self.unload()?;
            }
            return self.manage(&["bootstrap", &self.domain()?, &path.to_string_lossy()]);
        }
        let name = self.target()?;
        self.manage(&["daemon-reload"])?;
        self.manage(&["enable", &name])?;
        self.manage(&["restart", &name])?;
        if !self.system {
            streams::note("it stops when you log out, unless you run `loginctl enable-linger`");
        }
        Ok(())
    }

    fn uninstall(&self) -> Result<()> {
        let path = self.installed()?.with_context(|| format!("no service named {} is installed", self.unit))?;
        self.unload()?;
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        streams::note(format_args!("removed {}", path.display()));
        if self.manager == Manager::Systemd { self.manage(&["daemon-reload"]) } else { Ok(()) }
    }

    /// Stops the service. A failure is only noted, so that a unit that never started can still be replaced or removed.
    fn unload(&self) -> Result<()> {
        let subcommand: &[&str] = if self.manager == Manager::Systemd { &["disable", "--now"] } else { &["bootout"] };
        self.manage(&[subcommand, &[&self.target()?]].concat())
            .unwrap_or_else(|why| streams::note(format_args!("{why:#}")));
        Ok(())
    }

    fn status(&self) -> Result<()> {
        self.installed()?.with_context(|| format!("no service named {} is installed", self.unit))?;
        let subcommand: &[&str] = if self.manager == Manager::Systemd { &["status", "--no-pager"] } else { &["print"] };
        self.manage(&[subcommand, &[&self.target()?]].concat()).with_context(|| format!("{} is not running", self.unit))
    }

    /// What the manager's commands call the service.
    fn target(&self) -> Result<String> {
        Ok(match self.manager {
            Manager::Systemd => format!("{}.service", self.unit),
            Manager::Launchd => format!("{}/{}", self.domain()?, self.unit),
        })
    }

    fn domain(&self) -> Result<String> {
        if self.system {
            return Ok("system".into());
        }
        let user = Command::new("id").arg("-u").output().context("cannot run id")?.stdout;
        Ok(format!("gui/{}", String::from_utf8_lossy(&user).trim()))
    }

    fn manage(&self, arguments: &[&str]) -> Result<()> {
        let program = if self.manager == Manager::Systemd { "systemctl" } else { "launchctl" };
        let scope = (self.manager == Manager::Systemd && !self.system).then_some("--user");
        let status = Command::new(program)
            .args(scope)
            .args(arguments)
            .status()
            .with_context(|| format!("cannot run {program}"))?;
        ensure!(status.success(), "`{program} {}` failed with {status}", arguments.join(" "));
        Ok(())
    }
}
