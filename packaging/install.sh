#!/bin/sh
# Installs the tensorweld command from a release, after checking the download against the release's SHA256SUMS.
set -eu

usage() {
  cat <<'END'
usage: install.sh [--prefix DIR] [--url URL]

  --prefix DIR  Install DIR/bin/tensorweld, and its completions under DIR/share [default: ~/.local]
  --url URL     The folder of a release's files [default: the release that this script came with]
END
}

fail() {
  echo "error: $*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null 2>&1; }

# Prints the Rust target of this machine.
find_target() {
  case "$(uname -s) $(uname -m)" in
    "Linux x86_64") echo x86_64-unknown-linux-gnu ;;
    "Linux aarch64" | "Linux arm64") echo aarch64-unknown-linux-gnu ;;
    "Darwin arm64") echo aarch64-apple-darwin ;;
    *) fail "this script has no build for $(uname -s) on $(uname -m); use the wheel, or cargo install" ;;
  esac
}

# Downloads the release's file of this name to the scratch folder.
download() {
  if has curl; then
    curl --fail --silent --show-error --location --retry 3 --output "$scratch/$1" "$url/$1"
  elif has wget; then
    wget --quiet --output-document "$scratch/$1" "$url/$1"
  else
    fail "curl or wget is needed"
  fi || fail "cannot download $url/$1"
}

verify() {
  expected=$(awk -v name="$1" '$2 == name { print $1 }' "$scratch/SHA256SUMS")
  [ -n "$expected" ] || fail "SHA256SUMS does not list $1"
  if has sha256sum; then
    found=$(sha256sum <"$scratch/$1")
  elif has shasum; then
    found=$(shasum -a 256 <"$scratch/$1")
  else
    fail "sha256sum or shasum is needed"
  fi
  [ "${found%% *}" = "$expected" ] || fail "the checksum of $1 is ${found%% *}, but SHA256SUMS has $expected"
}

# Copies a file to a path under the prefix. It is renamed into place, since the old one may be running.
place() {
  { mkdir -p "$(dirname "$prefix/$2")" && cp "$1" "$prefix/$2.new" && mv -f "$prefix/$2.new" "$prefix/$2"; } ||
    fail "cannot write $prefix/$2; choose another --prefix"
}

main() {
  prefix=${HOME:-}/.local
  # The release workflow fills this in.
  url="@RELEASE_URL@"
  while [ $# -gt 0 ]; do
    case "$1" in
      --prefix) prefix=${2:?needs a folder after --prefix} && shift ;;
      --url) url=${2:?needs a URL after --url} && shift ;;
      -h | --help) usage && exit ;;
      *) usage >&2 && exit 2 ;;
    esac
    shift
  done
  case "$url" in @*) fail "this copy of the script belongs to no release; give --url" ;; esac
  url=${url%/}

  name=tensorweld-$(find_target)
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  trap 'exit 130' INT TERM
  download SHA256SUMS
  download "$name.tar.gz"
  verify "$name.tar.gz"
  tar -xzf "$scratch/$name.tar.gz" -C "$scratch"
  files=$scratch/$name
  version=$("$files/tensorweld" --version) || fail "the program does not run here; on Linux it needs glibc 2.35 or later"

  place "$files/tensorweld" bin/tensorweld
  place "$files/completions/tensorweld.bash" share/bash-completion/completions/tensorweld
  place "$files/completions/tensorweld.fish" share/fish/vendor_completions.d/tensorweld.fish
  place "$files/completions/tensorweld.zsh" share/zsh/site-functions/_tensorweld
  echo "installed $version as $prefix/bin/tensorweld"
  case ":$PATH:" in
    *":$prefix/bin:"*) ;;
    *) echo "add $prefix/bin to PATH to call it by name" ;;
  esac
}

# Nothing runs until here, so a script that was cut short on its way does nothing.
main "$@"
