//! Starts the binary, and reads fixtures and what it wrote.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;
use tensorweld_formats::testing::Gguf;

/// The text that the `.tokens` of every fixture without experts begin with.
pub const PROMPT: &str = "<|im_start|>user\nIt's 42 trees, isn't it? 盆栽<|im_end|>\n<|im_start|>assistant\n<think>\n";
/// The fixture that is quickest to run.
pub const LLAMA: &str = "llama-f16.gguf";

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models").join(name)
}

/// A fixture's token ids.
pub fn fixture_tokens(name: &str) -> Vec<u32> {
    ids(&fs::read_to_string(fixture(name).with_extension("tokens")).unwrap())
}

/// The rows of logits that transformers gave for a fixture's token ids.
pub fn fixture_logits(name: &str) -> Vec<Vec<f32>> {
    read_rows(&fixture(name).with_extension("logits.npy"))
}

pub fn ids(text: &str) -> Vec<u32> {
    text.split_whitespace().map(|id| id.parse().unwrap()).collect()
}

pub fn read_rows(path: &Path) -> Vec<Vec<f32>> {
    let array = npyz::NpyFile::new(BufReader::new(File::open(path).unwrap())).unwrap();
    let &[_, width] = array.shape() else { panic!("expected two axes, found {:?}", array.shape()) };
    array.into_vec::<f32>().unwrap().chunks(width as usize).map(<[f32]>::to_vec).collect()
}

/// A folder for the files of one test.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    /// An edited copy of [`LLAMA`].
    pub fn llama(&self, edit: impl FnOnce(Gguf) -> Gguf) -> PathBuf {
        self.file("model.gguf", edit(Gguf::load(fixture(LLAMA))).to_bytes())
    }
}

/// A command line that is being put together.
pub struct Invocation {
    pub command: Command,
    stdin: Vec<u8>,
}

/// `tensorweld NAME`, which cannot reach the network, and takes the CPU unless it is given a device.
pub fn command(name: &str) -> Invocation {
    let mut line = Command::new(env!("CARGO_BIN_EXE_tensorweld"));
    line.arg(name).env("HF_HUB_OFFLINE", "1").env("TENSORWELD_DEVICE", "cpu").env_remove("TENSORWELD_LOG");
    Invocation { command: line, stdin: Vec::new() }
}

/// [`command`] with a model.
pub fn tensorweld(name: &str, model: impl AsRef<OsStr>) -> Invocation {
    let mut line = command(name);
    line.command.arg(model);
    line
}

impl Invocation {
    /// Arguments without spaces in them.
    pub fn flags(mut self, flags: &str) -> Self {
        self.command.args(flags.split_whitespace());
        self
    }

    pub fn option(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.arg(name).arg(value);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn stdin(self, input: impl AsRef<[u8]>) -> Self {
        Self { stdin: input.as_ref().to_vec(), ..self }
    }

    pub fn spawn(mut self) -> Child {
        let mut child =
            self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // A command that fails early has stopped reading.
        let _ = child.stdin.take().unwrap().write_all(&self.stdin);
        child
    }

    #[track_caller]
    pub fn succeeds(self) -> Output {
        let output = Output::of(self.spawn());
        assert_eq!(output.status, Some(0), "{}", output.stderr);
        output
    }

    /// The JSON object on stdout, given `--json`.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.flags("--json").succeeds().stdout).unwrap()
    }

    /// Checks for a non-zero exit with one message, and no panic, that mentions each of `causes`.
    #[track_caller]
    pub fn fails(self, causes: &[&str]) -> Output {
        let output = Output::of(self.spawn());
        let errors: Vec<&str> = output.stderr.lines().filter(|line| line.starts_with("error:")).collect();
        assert!(matches!(output.status, Some(1 | 2)) && errors.len() == 1, "{:?}: {}", output.status, output.stderr);
        assert!(causes.iter().all(|cause| errors[0].contains(cause)), "{:?} lacks one of {causes:?}", errors[0]);
        output
    }
}

pub struct Output {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn of(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}
