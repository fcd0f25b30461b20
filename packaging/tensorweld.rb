# Installs a release's binaries. packaging/assemble fills in the words between at signs.
class Tensorweld < Formula
  desc "LLM inference engine that compiles static op graphs into fused plans"
  homepage "@HOMEPAGE@"
  version "@VERSION@"
  license "Apache-2.0"

  on_macos do
    depends_on arch: :arm64

    url "@RELEASE_URL@/tensorweld-aarch64-apple-darwin.tar.gz"
    sha256 "@tensorweld-aarch64-apple-darwin.tar.gz@"
  end

  on_linux do
    on_arm do
      url "@RELEASE_URL@/tensorweld-aarch64-unknown-linux-gnu.tar.gz"
      sha256 "@tensorweld-aarch64-unknown-linux-gnu.tar.gz@"
    end
    on_intel do
      url "@RELEASE_URL@/tensorweld-x86_64-unknown-linux-gnu.tar.gz"
      sha256 "@tensorweld-x86_64-unknown-linux-gnu.tar.gz@"
    end
  end

  def install
    bin.install "tensorweld"
    doc.install Dir["docs/*"]
    bash_completion.install "completions/tensorweld.bash" => "tensorweld"
    fish_completion.install "completions/tensorweld.fish"
    zsh_completion.install "completions/tensorweld.zsh" => "_tensorweld"
  end

  test do
    assert_match version.to_s, shell_output("#{bin}/tensorweld --version")
    assert_match "cpu", shell_output("#{bin}/tensorweld devices")
  end
end
