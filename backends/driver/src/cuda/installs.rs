//! Searches for NVRTC where people install it: CUDA toolkits, conda environments and pip packages.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// The environment variable that names the library or its folder. If it is set, no other place is searched.
pub(super) const VARIABLE: &str = "TENSORWELD_NVRTC";

/// The library's file names, newest version first.
const NAMES: [&str; 2] =
    if cfg!(windows) { ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"] } else { ["libnvrtc.so.13", "libnvrtc.so.12"] };

/// The variables that name a toolkit, a conda environment or a Python one.
const PREFIX_VARIABLES: [&str; 5] = ["CUDA_PATH", "CUDA_HOME", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONUSERBASE"];

/// Where one kind of operating system keeps libraries. Every path is a glob pattern.
struct Layout {
    /// The folders of libraries under a prefix.
    folders: &'static [&'static str],
    /// The folders of Python's packages under a prefix.
    packages: &'static [&'static str],
    /// The folders of libraries under a folder of Python's packages.
    in_packages: &'static [&'static str],
    /// Prefixes that `PATH` does not lead to. Each is an environment variable, and a pattern under the folder that it
    /// names.
    prefixes: &'static [(&'static str, &'static str)],
}

const UNIX: Layout = Layout {
    folders: &["lib64", "lib", "targets/*/lib"],
    packages: &["lib/python3*/*-packages", "lib64/python3*/*-packages"],
    in_packages: &["nvidia/cu*/lib"],
    prefixes: &[
        ("HOME", ".local"),
        ("PYENV_ROOT", "versions/*"),
        ("HOME", ".pyenv/versions/*"),
        ("HOME", ".local/share/mise/installs/python/*"),
    ],
};

const WINDOWS: Layout = Layout {
    folders: &["bin", "bin/x64", "Library/bin", "Library/bin/x64"],
    // The second is that of `pip install --user`, which pip also falls back to.
    packages: &["Lib/site-packages", "Python3*/site-packages"],
    in_packages: &["nvidia/cu*/bin", "nvidia/cu*/bin/*", "torch/lib"],
    prefixes: &[
        ("APPDATA", "Python"),
        ("LOCALAPPDATA", "Programs/Python/Python3*"),
        ("LOCALAPPDATA", "Python/pythoncore-*"),
        ("LOCALAPPDATA", "Packages/PythonSoftwareFoundation.Python.3*/LocalCache/local-packages"),
        ("PYENV_ROOT", "versions/*"),
        ("USERPROFILE", ".pyenv/pyenv-win/versions/*"),
    ],
};

/// Where pyenv and asdf keep their Pythons, relative to the parent of the folder of shims that is in `PATH`.
const BESIDE_SHIMS: [&str; 2] = ["versions/*", "installs/python/*"];

/// The libraries to try, in order. A bare file name is left to the system's loader.
pub(super) fn candidates() -> Vec<PathBuf> {
    if let Some(chosen) = env::var_os(VARIABLE).filter(|path| !path.is_empty()) {
        let chosen = std::path::absolute(&chosen).unwrap_or_else(|_| chosen.into());
        let inside: Vec<_> = libraries_in(&chosen).collect();
        return if inside.is_empty() { vec![chosen] } else { inside };
    }
    let mut found = Vec::from(NAMES.map(PathBuf::from));
    let layout = if cfg!(windows) { WINDOWS } else { UNIX };
    let mut prefixes = layout.prefixes(|name| env::var_os(name));
    // A Python that has loaded the engine was started as `PREFIX/bin/python`, even if its environment is not active.
    let program = PathBuf::from(env::args_os().next().unwrap_or_default());
    prefixes.extend(program.ancestors().skip(1).take(2).filter(|prefix| prefix.is_absolute()).map(Path::to_owned));
    for library in prefixes.iter().flat_map(|prefix| layout.libraries_under(prefix)) {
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

impl Layout {
    /// The prefixes under which NVRTC may be installed. `variable` reads an environment variable.
    fn prefixes(&self, variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
        let mut prefixes: Vec<_> = PREFIX_VARIABLES.into_iter().filter_map(&variable).map(PathBuf::from).collect();
        // This finds the Python that `pip` installs into, whether or not an environment is active.
        for folder in env::split_paths(&variable("PATH").unwrap_or_default()) {
            if ["python3", "python.exe", "nvcc"].iter().any(|program| folder.join(program).is_file()) {
                prefixes.extend(folder.ancestors().take(2).map(Path::to_owned));
            }
            if let Some(root) = folder.parent().filter(|_| folder.ends_with("shims")) {
                prefixes.extend(BESIDE_SHIMS.iter().flat_map(|pattern| matches(root, pattern)));
            }
        }
        for (name, pattern) in self.prefixes {
            prefixes.extend(variable(name).iter().flat_map(|folder| matches(folder.as_ref(), pattern)));
        }
        if cfg!(unix) {
            prefixes.extend(["/usr/local/cuda", "/opt/cuda", "/usr/local"].map(PathBuf::from));
            prefixes.extend(matches(Path::new("/usr/local"), "cuda-*"));
        }
        // Code is never loaded from wherever the program happens to run.
        prefixes.retain(|prefix| prefix.is_absolute());
        prefixes
    }

    /// The NVRTC libraries of any toolkit or pip package under a prefix.
    fn libraries_under(&self, prefix: &Path) -> Vec<PathBuf> {
        let all = |folder: &Path, patterns: &[&str]| {
            Vec::from_iter(patterns.iter().flat_map(|pattern| matches(folder, pattern)))
        };
        let mut folders = all(prefix, self.folders);
        folders.extend(all(prefix, self.packages).iter().flat_map(|packages| all(packages, self.in_packages)));
        folders.iter().flat_map(|folder| libraries_in(folder)).collect()
    }
}

fn libraries_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    NAMES.map(|name| folder.join(name)).into_iter().filter(|library| library.is_file())
}

/// The paths under `folder` that match a glob pattern.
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
        assert_eq!(UNIX.libraries_under(prefix.path()), files[..3]);
        assert_eq!(builtins_beside(&files[0]), files[3..4]);
    }

    #[test]
    fn pip_installs_are_found_under_pyenv_and_in_the_users_own_folders() {
        let store = "Packages/PythonSoftwareFoundation.Python.3.12_qbz5n2kfra8p0/LocalCache/local-packages/Python312";
        for (layout, variable, value, packages) in [
            (UNIX, "HOME", "", ".pyenv/versions/3.12.4/lib/python3.12"),
            (UNIX, "HOME", "", ".local/lib/python3.12"),
            (UNIX, "PYENV_ROOT", "pyenv", "pyenv/versions/3.13.0/lib/python3.13"),
            (UNIX, "PATH", "pyenv/shims", "pyenv/versions/3.13.0/lib/python3.13"),
            (UNIX, "PYTHONUSERBASE", "base", "base/lib64/python3.13"),
            (WINDOWS, "APPDATA", "", "Python/Python312"),
            (WINDOWS, "LOCALAPPDATA", "", "Programs/Python/Python313/Lib"),
            (WINDOWS, "LOCALAPPDATA", "", store),
            (WINDOWS, "USERPROFILE", "", ".pyenv/pyenv-win/versions/3.12.4/Lib"),
        ] {
            let root = tempfile::tempdir().unwrap();
            let inner = if layout.folders == WINDOWS.folders { "bin/x86_64" } else { "lib" };
            let folder = root.path().join(packages).join("site-packages/nvidia/cu13").join(inner);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join(NAMES[0]), "").unwrap();
            let prefixes = layout.prefixes(|name| (name == variable).then(|| root.path().join(value).into()));
            let mut found = prefixes.iter().flat_map(|prefix| layout.libraries_under(prefix));
            assert!(found.any(|library| library == folder.join(NAMES[0])), "{packages}");
        }
    }
}
