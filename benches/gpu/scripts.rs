//! The Python scripts that write models and time llama.cpp.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::cases::{Case, Phase, Workload};

const PEER: &str = "benches/gpu_peer_bench.py";

/// Runs the repository's Python scripts with one interpreter.
pub struct Scripts {
    pub python: PathBuf,
}

impl Scripts {
    fn command(&self, script: &str) -> Command {
        let mut command = Command::new(&self.python);
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(script));
        command
    }

    /// Writes a model with random weights into `folder`, unless it is there already.
    pub fn write_model(&self, case: &Case, format: &str, folder: &Path) -> Result<PathBuf> {
        let stem = case.layers.map_or(case.shape.to_owned(), |layers| format!("{}-{layers}-layers", case.shape));
        let name = format!("{stem}-{format}.gguf");
        if !folder.join(&name).exists() {
            // An interrupted run must leave no short file under that name.
            let unfinished = tempfile::tempdir_in(folder)?;
            let mut command = self.command("oracle/make_benchmark.py");
            command.args(["--shape", case.shape, "--formats", format, "--out"]).arg(unfinished.path().join(stem));
            command.args(case.layers.map(|layers| format!("--layers={layers}")));
            let remedy = "writing models needs Python with `pip install numpy gguf`; name it with --python";
            ensure!(command.status().context(remedy)?.success(), remedy);
            std::fs::rename(unfinished.path().join(&name), folder.join(&name))?;
        }
        Ok(folder.join(name))
    }

    /// Whether llama.cpp is installed with a GPU backend.
    pub fn has_peer(&self) -> bool {
        let mut command = self.command(PEER);
        command.arg("--check").stderr(Stdio::null()).status().is_ok_and(|status| status.success())
    }

    /// llama.cpp's tokens per second for each workload, or `None` for one that it could not do.
    pub fn time_peer(&self, model: &Path, workloads: &[Workload]) -> Result<Vec<Option<f64>>> {
        let argument = |&Workload { phase, tokens, sequences, depth }: &Workload| {
            format!("{},{tokens},{sequences},{depth}", if phase == Phase::Prefill { "prefill" } else { "decode" })
        };
        let output = self.command(PEER).arg(model).args(workloads.iter().map(argument)).output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        let last_lines = Vec::from_iter(log.lines().skip(log.lines().count().saturating_sub(5)));
        ensure!(output.status.success(), "llama.cpp failed:\n{}", last_lines.join("\n"));
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}
