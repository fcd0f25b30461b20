//! `tensorweld service`, against stand-ins for the service managers that only record their commands.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::cli::{Invocation, Scratch, command};

fn service(scratch: &Scratch, flags: &str) -> Invocation {
    let path = format!("{}:/usr/bin:/bin", scratch.path("").display());
    let mut line = command("service").flags(flags).env("PATH", path).env("HOME", scratch.path("home"));
    line.command.env_remove("XDG_CONFIG_HOME").env_remove("TENSORWELD_API_KEY");
    line
}

#[test]
fn a_unit_is_installed_asked_about_and_removed() {
    for (manager, program, path, commands) in [
        (
            "systemd",
            "systemctl",
            ".config/systemd/user/llm.service",
            "daemon-reload enable restart status disable daemon-reload",
        ),
        ("launchd", "launchctl", "Library/LaunchAgents/llm.plist", "bootstrap print bootout"),
    ] {
        let scratch = Scratch::new();
        let recorder = scratch.file(program, "#!/bin/sh\n[ $1 = --user ] && shift\necho $1 >> $0.log\n");
        fs::set_permissions(&recorder, PermissionsExt::from_mode(0o755)).unwrap();
        let run = |action| service(&scratch, &format!("{action} --unit llm --manager {manager}"));
        let printed = run("install --print").flags("m.gguf --port 9").succeeds().stdout;
        let unit = scratch.path("home").join(path);
        assert!(!unit.exists());
        run("install").flags("m.gguf --port 9").succeeds();
        assert_eq!(fs::read_to_string(&unit).unwrap(), printed);
        run("status").succeeds();
        run("uninstall").succeeds();
        run("status").fails(&["no service named llm"]);
        assert_eq!(fs::read_to_string(recorder.with_extension("log")).unwrap().trim().replace('\n', " "), commands);

        fs::write(&unit, "somebody else's").unwrap();
        run("install").flags("m.gguf").fails(&["not tensorweld's"]);
    }
}

#[test]
fn arguments_are_checked_and_quoted_and_no_key_is_written() {
    let scratch = Scratch::new();
    let print = |manager| service(&scratch, &format!("install --print --manager {manager} m.gguf"));
    let quoted = |manager| print(manager).option("--name", r#"a "$b" 5% <c\>"#).succeeds().stdout;
    assert!(quoted("systemd").contains(r#" "serve" "m.gguf" "--name" "a \"$$b\" 5%% <c\\>""#));
    assert!(quoted("launchd").contains(r#"<string>a "$b" 5% &lt;c\&gt;</string>"#));
    print("systemd").option("--name", "a\nUser=root").fails(&["control characters"]);
    print("systemd").flags("--prot 9").fails(&["--prot"]);
    print("systemd").flags("--api-key k").fails(&["--api-key-file"]);
    print("systemd").env("TENSORWELD_API_KEY", "k").fails(&["--api-key-file"]);
}
