//! Reads the command lines of people who come from llama.cpp.
//!
//! This comes before parsing, which would take a flag such as `-ngl` for `-n gl`.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Command, Error};

/// The flags that give the model, which here is an argument.
const MODEL_FLAGS: [&str; 4] = ["-m", "--model", "-hf", "--hf-repo"];
/// The flags with the value by which llama.cpp asks for the default.
const DEFAULTS: [(&str, &str); 5] =
    [("-c", "0"), ("--ctx-size", "0"), ("-t", "-1"), ("--threads", "-1"), ("--seed", "-1")];

/// Flags of llama.cpp, and what to do in their place.
const POINTERS: [(&[&str], &str); 27] = [
    (
        &["-ngl", "--n-gpu-layers", "--gpu-layers"],
        "a GPU is used by default; choose with --device, and divide the layers with --split",
    ),
    (&["-dev", "-mg", "--main-gpu"], "use --device"),
    (&["-sm"], "use --split-mode"),
    (&["-ts", "--tensor-split"], "use --split"),
    (
        &["-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe", "-ot", "--override-tensor"],
        "use --cpu-experts N, or --cpu-experts all",
    ),
    (&["-ctk", "-ctv", "--cache-type-k", "--cache-type-v"], "use --kv-dtype"),
    (&["-b", "--batch-size", "-ub", "--ubatch-size"], "use --batch"),
    (&["-tb", "--threads-batch"], "use --threads"),
    (&["-np"], "use --parallel, with serve or bench"),
    (&["-s"], "use --seed"),
    (&["-sys", "--system-prompt"], "use --system, with run"),
    (&["--reverse-prompt"], "use --stop, with run"),
    (&["-j", "-jf", "--json-schema-file"], "use --json-schema, with run"),
    (&["--repeat-last-n"], "use --repeat-window"),
    (&["-md", "--model-draft"], "use --drafter"),
    (&["--lora-scaled"], "use --lora, which takes its scale from the adapter's alpha"),
    (&["-mm"], "use --mmproj"),
    (&["-hff", "--hf-file"], "name the model as owner/repo:FILE"),
    (&["-a", "--alias"], "use --name, with serve"),
    (&["--chat-template-file"], "use --chat-template"),
    (&["--chat-template-kwargs"], "use --template-var NAME=VALUE"),
    (&["--reasoning-budget"], "use --no-think with run, or --thinking-budget with serve"),
    (
        &["-no-cnv", "--no-conversation", "-st", "--single-turn"],
        "run answers a prompt and exits, and --raw skips the chat template",
    ),
    (&["-i", "--interactive", "-cnv", "--conversation"], "run chats when it has no prompt"),
    (
        &["-fa", "--flash-attn", "--jinja", "-cb", "--cont-batching", "--metrics"],
        "leave it out, since that is always on",
    ),
    (&["--mlock", "--no-mmap"], "leave it out; --memory-limit bounds the memory"),
    (&["-v", "--verbose"], "set TENSORWELD_LOG=debug"),
];

/// Rewrites the arguments of a process for `cli`, or says what takes the place of a flag that it lacks.
pub fn translate(cli: &Command, arguments: impl IntoIterator<Item = OsString>) -> Result<Vec<OsString>, Error> {
    let mut arguments = arguments.into_iter().peekable();
    let mut translated = Vec::from_iter(arguments.by_ref().take(2));
    let command = translated.get(1).and_then(|name| cli.find_subcommand(name));
    let Some(command) =
        command.filter(|command| command.get_positionals().any(|argument| argument.get_id() == "model"))
    else {
        return Ok(translated.into_iter().chain(arguments).collect());
    };

    while let Some(argument) = arguments.next_if(|argument| argument != "--") {
        let text = argument.to_string_lossy().into_owned();
        let (flag, attached) = text.split_once('=').map_or((&*text, None), |(flag, value)| (flag, Some(value)));
        if DEFAULTS.iter().any(|&(name, value)| name == text && arguments.next_if(|next| next == value).is_some()) {
            continue;
        }
        if let Some(takes_value) = takes_value(command, flag) {
            translated.push(argument);
            translated.extend(arguments.next_if(|_| takes_value && attached.is_none()));
        } else if MODEL_FLAGS.contains(&flag) {
            translated.splice(2..2, attached.map(OsString::from).or_else(|| arguments.next()));
        } else if let Some((_, advice)) = POINTERS.iter().find(|(flags, _)| flags.contains(&flag)) {
            return Err(Error::raw(ErrorKind::UnknownArgument, format!("{flag} is a flag of llama.cpp: {advice}\n")));
        } else {
            translated.push(argument);
        }
    }
    translated.extend(arguments);
    Ok(translated)
}

/// Whether a value follows this flag, if the command has it.
fn takes_value(command: &Command, flag: &str) -> Option<bool> {
    let is_flag = |argument: &&clap::Arg| {
        let mut longs = argument.get_long().into_iter().chain(argument.get_all_aliases().unwrap_or_default());
        argument.get_short().is_some_and(|short| flag == format!("-{short}"))
            || longs.any(|long| flag.strip_prefix("--") == Some(long))
    };
    command.get_arguments().find(is_flag).map(|argument| argument.get_action().takes_values())
}
