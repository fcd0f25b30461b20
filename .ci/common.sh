# What the scripts in this folder share. They source it from the repository's root.
# shellcheck shell=bash

# The debug build's command. `cargo test` builds it, with its CPU kernels optimised.
export binary=target/debug/tensorweld
# Larger fixtures, publishers' chat templates and trial kernels. The checks that need them are left out if it is absent.
export shared=../shared

stage() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

# Runs `cargo test` with these arguments, and fails unless a test ran. Cargo itself succeeds when a filter matches nothing, so
# a renamed test would silently leave the run. Give it at most one filter.
run_tests() {
  local log status=0
  log=$(mktemp)
  cargo test "$@" 2>&1 | tee "$log" || status=$?
  if [ "$status" = 0 ] && ! grep --quiet --extended-regexp '^test result: .* [1-9][0-9]* passed' "$log"; then
    echo "no test matches: cargo test $*" >&2
    status=1
  fi
  rm "$log"
  return "$status"
}

# Puts the Python packages of .ci/requirements.txt on PATH, in an environment under target/.
install_python_packages() {
  python3 -m venv target/ci-python
  export PATH=$PWD/target/ci-python/bin:$PATH
  pip install --quiet --no-compile --requirement .ci/requirements.txt
}

# Puts MPICH's launcher on PATH, from conda-forge. Debian's MPICH is too old to have MPI's standard ABI.
install_mpi() {
  if [ ! -x target/ci-mpi/bin/mpiexec ]; then
    command -v micromamba >/dev/null || { echo "the tests of MPI need micromamba on PATH" >&2 && return 1; }
    micromamba create --yes --quiet --prefix "$PWD/target/ci-mpi" --channel conda-forge 'mpich>=5,<6'
  fi
  export PATH=$PATH:$PWD/target/ci-mpi/bin
}

# Compares the logits of fixtures on a device, two at a time, since compiling kernels keeps only one core busy.
compare_logits() {
  printf '%s\0' "${@:2}" | xargs -0 -n 1 -P 2 python "$shared/tools/parity.py" --bin "$binary" --device "$1"
}

# Without a runtime folder, Mesa prints an error each time that it starts.
export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-$PWD/target}
