//! Renders a service as a systemd unit or a launchd property list.

use anyhow::{Result, ensure};

/// The comment that tells our units from others.
pub const MARK: &str = "Written by tensorweld service install.";

pub struct Unit<'a> {
    pub name: &'a str,
    pub command: Vec<String>,
    pub folder: String,
    pub variables: Vec<(&'a str, String)>,
    pub user: Option<String>,
    pub stop_seconds: u64,
}

impl Unit<'_> {
    fn check(&self) -> Result<()> {
        let values = self.variables.iter().map(|(_, value)| value);
        for text in self.command.iter().chain([&self.folder]).chain(&self.user).chain(values) {
            ensure!(!text.contains(char::is_control), "a unit cannot hold the control characters in {text:?}");
        }
        Ok(())
    }

    pub fn systemd(&self, is_system: bool) -> Result<String> {
        self.check()?;
        let plain = |text: &str| text.replace('%', "%%");
        let quoted = |text: &str| format!("\"{}\"", plain(text).replace('\\', "\\\\").replace('"', "\\\""));
        let command = Vec::from_iter(self.command.iter().map(|word| quoted(word).replace('$', "$$"))).join(" ");
        let variables =
            self.variables.iter().map(|(name, value)| format!("Environment={}\n", quoted(&format!("{name}={value}"))));
        let further: String = variables.chain(self.user.iter().map(|user| format!("User={}\n", plain(user)))).collect();
        Ok(format!(
            "# {MARK}
[Unit]
Description=tensorweld model server
After=network.target

[Service]
Type=exec
ExecStart={command}
WorkingDirectory={}
{further}Restart=on-failure
RestartSec=5
TimeoutStopSec={}
LimitNOFILE=65536
NoNewPrivileges=true

[Install]
WantedBy={}.target
",
            plain(&self.folder),
            self.stop_seconds,
            if is_system { "multi-user" } else { "default" },
        ))
    }

    pub fn launchd(&self, log: &str) -> Result<String> {
        self.check()?;
        let string = |text: &str| {
            format!("<string>{}</string>", text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
        };
        let command: String = self.command.iter().map(|word| format!("\n    {}", string(word))).collect();
        let variables: String =
            self.variables.iter().map(|(name, value)| format!("<key>{name}</key>{}", string(value))).collect();
        let user: String = self.user.iter().map(|user| format!("\n  <key>UserName</key>{}", string(user))).collect();
        Ok(format!(
            r#"<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE plist PUBLIC "-//Apple//DTD PLIST 1.0//EN" "http://www.apple.com/DTDs/PropertyList-1.0.dtd">
<!-- {MARK} -->
<plist version="1.0">
<dict>
  <key>Label</key>{}
  <key>ProgramArguments</key>
  <array>{command}
  </array>
  <key>WorkingDirectory</key>{}
  <key>EnvironmentVariables</key><dict>{variables}</dict>{user}
  <key>StandardErrorPath</key>{}
  <key>RunAtLoad</key><true/>
  <key>KeepAlive</key><dict><key>SuccessfulExit</key><false/></dict>
  <key>ExitTimeOut</key><integer>{}</integer>
  <key>ProcessType</key><string>Interactive</string>
</dict>
</plist>
"#,
            string(self.name),
            string(&self.folder),
            string(log),
            self.stop_seconds,
        ))
    }
}
