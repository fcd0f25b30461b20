# The tensorweld command, with NVRTC for NVIDIA's cards and Mesa's Vulkan for others. From the repository's root:
#
#     docker build --file packaging/Dockerfile --tag tensorweld .
#
# `--build-context binary=FOLDER` takes FOLDER/tensorweld, and compiles nothing.

FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release

FROM scratch AS binary
COPY --from=build /source/target/release/tensorweld /

FROM python:3.13-slim-bookworm AS nvrtc
RUN pip install --no-cache-dir --target /packages "nvidia-cuda-nvrtc==13.0.*"

FROM debian:bookworm-slim
# Debian keeps only the latest version of a package, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
  && apt-get install --yes --no-install-recommends ca-certificates libvulkan1 mesa-vulkan-drivers \
  && rm -rf /var/lib/apt/lists/* \
  && useradd --uid 1000 --create-home tensorweld \
  && install --directory --owner tensorweld /cache
COPY --from=nvrtc /packages /opt/nvrtc
COPY --from=binary /tensorweld /usr/local/bin/
ENV HF_HOME=/cache/huggingface \
  TENSORWELD_CACHE_DIR=/cache/tensorweld \
  TENSORWELD_NVRTC=/opt/nvrtc/nvidia/cu13/lib \
  NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
VOLUME /cache
EXPOSE 8080
ENTRYPOINT ["tensorweld"]
CMD ["--help"]
