//! The places where people have NVRTC.

use std::env;
use std::path::{Path, PathBuf};

/// Names the library, or its folder. No other is then looked for.
pub(super) const VARIABLE: &str = "TENSORWELD_NVRTC";

/// Newest first.
const NAMES: [&str; 2] =
    if cfg!(windows) { ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"] } else { ["libnvrtc.so.13", "libnvrtc.so.12"] };

/// The variables that name a toolkit, a conda environment or a Python one.
const PREFIX_VARIABLES: [&str; 4] = ["CUDA_PATH", "CUDA_HOME", "VIRTUAL_ENV", "CONDA_PREFIX"];

/// Patterns for the folders of libraries under such a prefix.
const FOLDERS: &[&str] = if cfg!(windows) {
    &[
        "bin",
        "bin/x64",
        "Library/bin",
        "Library/bin/x64",
        "Lib/site-packages/nvidia/cu*/bin",
        "Lib/site-packages/nvidia/cu*/bin/*",
        "Lib/site-packages/torch/lib",
    ]
} else {
    &["lib64", "lib", "targets/*/lib", "lib/python3*/*-packages/nvidia/cu*/lib"]
};

/// Libraries to try, in order. A bare name is left to the system's loader.
pub(super) fn candidates() -> Vec<PathBuf> {
    if let Some(chosen) = env::var_os(VARIABLE).filter(|path| !path.is_empty()) {
        let chosen = std::path::absolute(&chosen).unwrap_or_else(|_| chosen.into());
        let inside: Vec<_> = libraries_in(&chosen).collect();
        return if inside.is_empty() { vec![chosen] } else { inside };
    }
    let mut found = Vec::from(NAMES.map(PathBuf::from));
    for library in prefixes().iter().flat_map(|prefix| libraries_under(prefix)) {
        if !found.contains(&library) {
            found.push(library);
        }
    }
    found
}

/// The libraries of built-in headers beside an NVRTC, which it loads by name and so misses outside the loader's path.
pub(super) fn builtins_beside(library: &Path) -> Vec<PathBuf> {
    let pattern = if cfg!(windows) { "nvrtc-builtins64_*.dll" } else { "libnvrtc-builtins.so.*" };
    library.parent().filter(|folder| folder.is_absolute()).map_or_else(Vec::new, |folder| matches(folder, pattern))
}

fn prefixes() -> Vec<PathBuf> {
    let mut prefixes: Vec<_> = PREFIX_VARIABLES.iter().filter_map(env::var_os).map(PathBuf::from).collect();
    // This finds the Python that `pip` installs into, whether or not an environment is active.
    for folder in env::split_paths(&env::var_os("PATH").unwrap_or_default()) {
        if ["python3", "python.exe", "nvcc"].iter().any(|program| folder.join(program).is_file()) {
            prefixes.extend(folder.ancestors().take(2).map(Path::to_owned));
        }
    }
    if cfg!(unix) {
        prefixes.extend(dirs::home_dir().map(|home| home.join(".local")));
        prefixes.extend(["/usr/local/cuda", "/opt/cuda", "/usr/local"].map(PathBuf::from));
        prefixes.extend(matches(Path::new("/usr/local"), "cuda-*"));
    }
    // Code is never loaded from wherever the program happens to run.
    prefixes.retain(|prefix| prefix.is_absolute());
    prefixes
}

fn libraries_under(prefix: &Path) -> Vec<PathBuf> {
    let folders: Vec<_> = FOLDERS.iter().flat_map(|pattern| matches(prefix, pattern)).collect();
    folders.iter().flat_map(|folder| libraries_in(folder)).collect()
}

fn libraries_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    NAMES.map(|name| folder.join(name)).into_iter().filter(|library| library.is_file())
}

fn matches(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    // Collecting the components gives the system's own separators, which Windows' loader insists on.
    glob::glob(&pattern).into_iter().flatten().flatten().map(|path| path.components().collect()).collect()
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn toolkits_and_pip_installs_are_found_under_a_prefix() {
        let prefix = tempfile::Builder::new().prefix("env [1]").tempdir().unwrap();
        let files = [
            "lib64/libnvrtc.so.12",
            "lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
            "lib64/libnvrtc-builtins.so.12.4",
            "lib64/libnvrtc.so.11.2",
        ]
        .map(|file| prefix.path().join(file));
        for file in &files {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        assert_eq!(libraries_under(prefix.path()), files[..3]);
        assert_eq!(builtins_beside(&files[0]), files[3..4]);
    }
}
