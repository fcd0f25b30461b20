#!/usr/bin/env python3
"""Regenerates tests/fixtures/images. Expected values come from transformers and Pillow.

NAME.mmproj.gguf, or the folder NAME.mmproj, is a tower for the fixture model NAME. NAME.tokens has a run of pads for
wide.png and one for tall.png, and NAME.logits.npy the logits after each token. sizes.jsonl says what the publishers'
processors make of a pattern at several sizes. In files/, NAME.seen.png has the pixels that a model should see in NAME.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import ExifTags, Image, ImageOps

import fixture_models
import parts
from towers import GLM_FLASH, QWEN_27B, Tower

TOWERS = {
    "bonsai2-tied": Tower("qwen3_5", "q8_0", width=32),
    "qwen35-safetensors": Tower("qwen3_5", "bf16"),
    "qwen4exp": Tower("qwen4_exp", "f16"),
    "glm5next": Tower("glm5_next", "f16"),
}
#: The images' heights and widths. The first is scaled down, and the second up.
IMAGE_SIZES = {"wide": (27, 45), "tall": (13, 7)}
SIZES = [(1080, 1920), (400, 400), (50, 100), (6000, 8000), (211, 333), (80, 48), (1, 1), (20, 3999), (5000, 3001)]
#: Sizes that are scaled down to 40 tokens. Pillow begins with the width of the first, and the height of the second.
SHRUNK = [(211, 333), (600, 201)]


def make_model(stem: Path, tower: Tower, images: list[Image.Image]) -> None:
    (s, text), rng = fixture_models.rebuild(stem.name), np.random.default_rng(1)
    start, pad, end = range(s.vocab - 3, s.vocab)
    settings = {"text_config": text.config.get_text_config().to_dict(), "vision_config": tower.config(s.hidden)}
    config = transformers.AutoConfig.for_model(tower.model_type, **settings, image_token_id=pad)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").float().eval()
    model.model.language_model, model.lm_head = text.get_decoder(), text.lm_head
    visual = model.model.visual
    drawn = parts.randomise(rng, visual, tower.packing_of, {"qkv.weight": 1.5, "pos_embed": 3.0})
    if tower.packing == "bf16":
        tower.write_folder(stem.with_suffix(".mmproj"), visual)
    else:
        tower.write_gguf(stem.with_suffix(".mmproj.gguf"), visual, drawn)

    def words(count: int) -> list[int]:
        return [int(word) for word in rng.integers(0, s.vocab - s.padding, count)]

    inputs, tokens = tower.processor()(images, return_tensors="pt"), words(2)
    for grid in inputs["image_grid_thw"]:
        tokens += [start, *[pad] * (int(grid.prod()) // 4), end, *words(7)]
    ids = torch.tensor([tokens])
    logits = model(**inputs, input_ids=ids, mm_token_type_ids=ids.eq(pad).int(), use_cache=False).logits[0]
    np.save(stem.with_suffix(".logits.npy"), logits.numpy())
    stem.with_suffix(".tokens").write_text(" ".join(map(str, tokens)) + "\n")


def pattern(height: int, width: int) -> Image.Image:
    y, x, colour = np.ogrid[:height, :width, :3]
    return Image.fromarray(((x * x // 7 + y * (x % 13 + colour) + 90 * colour) % 256).astype(np.uint8))


def checksum(patches: np.ndarray) -> int:
    """Weighs the `n`th level of the patches, unnormalised, by `n % 251`."""
    levels = patches.ravel().astype(np.int64)
    return int(levels @ (np.arange(len(levels)) % 251))


def gemma_sizes() -> list[dict[str, object]]:
    """Gemma's processors give patches row by row. The checksum takes them window by window, as Qwen's gives them."""
    lines: list[dict[str, object]] = []
    raw = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}

    def add(tower: str, tokens: int, size: tuple[int, int], patches: np.ndarray, merge: int) -> None:
        grid = [side // merge for side in patches.shape[:2]]
        windows = patches.reshape(grid[0], merge, grid[1], merge, -1).swapaxes(1, 2)
        lines.append(
            {"tower": tower, "tokens": [tokens] * 2, "size": size, "grid": grid, "checksum": checksum(windows)}
        )

    for size in [*SIZES, SHRUNK[1]]:
        for side in [4, 16]:
            square = transformers.Gemma3ImageProcessorPil(size={"height": 56 * side, "width": 56 * side})
            pixels = square([pattern(*size)], **raw)["pixel_values"][0]
            add("gemma3", side**2, size, pixels.reshape(3, 4 * side, 14, 4 * side, 14).transpose(1, 3, 2, 4, 0), 4)
        for tokens in [70, 280]:
            inputs = transformers.Gemma4ImageProcessorPil(max_soft_tokens=tokens)([pattern(*size)], **raw)
            columns, rows = inputs["image_position_ids"][0].max(axis=0) + 1
            add("gemma4", tokens, size, inputs["pixel_values"][0, : rows * columns].reshape(rows, columns, -1), 3)
    return lines


def make_sizes(path: Path) -> None:
    lines: list[dict[str, object]] = []
    for name, tower in {"qwen": QWEN_27B, "glm": GLM_FLASH}.items():
        for tokens, size in [*((tower.tokens, size) for size in SIZES), *(((4, 40), size) for size in SHRUNK)]:
            processor = replace(tower, tokens=tokens).processor()
            inputs = processor([pattern(*size)], do_rescale=False, do_normalize=False, return_tensors="np")
            grid = (inputs["image_grid_thw"][0, 1:] // 2).tolist()
            total = checksum(inputs["pixel_values"])
            lines.append({"tower": name, "tokens": tokens, "size": size, "grid": grid, "checksum": total})
    lines += gemma_sizes()
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def make_files(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    base, sideways = pattern(5, 6).resize((24, 16), Image.Resampling.BILINEAR), Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    clear = Image.merge("RGBA", [*base.split(), pattern(16, 24).convert("L")])
    base.save(folder / "turned.webp", lossless=True, exif=sideways)
    base.save(folder / "photo.jpg", quality=95, subsampling=0, exif=sideways)
    base.convert("CMYK").save(folder / "print.jpg", quality=95, progressive=True)
    clear.save(folder / "clear.webp", lossless=True, exact=True)
    clear.quantize(16).save(folder / "palette.png")
    base.convert("L").save(folder / "grey.png")
    for path in [path for path in folder.iterdir() if ".seen" not in path.name]:
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
        seen = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        Image.fromarray(np.array(seen)).save(path.with_suffix(".seen.png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "tests/fixtures/images")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    rng = np.random.default_rng(1)
    images = [Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)) for size in IMAGE_SIZES.values()]
    for name, image in zip(IMAGE_SIZES, images, strict=True):
        image.save(args.out / f"{name}.png")
    for name, tower in TOWERS.items():
        make_model(args.out / name, tower, images)
    make_files(args.out / "files")
    make_sizes(args.out / "sizes.jsonl")


if __name__ == "__main__":
    main()
