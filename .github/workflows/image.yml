# When a draft release is published, pushes its container images to the repository's own registry, as one image for both
# architectures.
name: image

on:
  release:
    types: [published]

permissions:
  contents: read
  packages: write

jobs:
  push:
    runs-on: ubuntu-latest
    env:
      GH_TOKEN: ${{ github.token }}
      TAG: ${{ github.event.release.tag_name }}
      IS_PRERELEASE: ${{ github.event.release.prerelease }}
    steps:
      - run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          gh release download "$TAG" --repo "$GITHUB_REPOSITORY" --pattern 'tensorweld-image-*'
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          for architecture in amd64 arm64; do
            docker load --input "tensorweld-image-$architecture.tar.gz"
            docker tag tensorweld "$image:$TAG-$architecture"
            docker push "$image:$TAG-$architecture"
          done
          tags=(--tag "$image:$TAG")
          [ "$IS_PRERELEASE" = true ] || tags+=(--tag "$image:latest")
          docker buildx imagetools create "${tags[@]}" "$image:$TAG-amd64" "$image:$TAG-arm64"
