//! Decoding against Pillow, and resizing against transformers' processors.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use image::{ImageFormat, Rgb, RgbImage};
use serde_json::{Value, from_value};
use tensorweld_images::{Filter, Fit, Image, Patching, PixelOrder};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/images").join(name)
}

/// A preprocessing whose normalisation leaves each level as it is.
fn patching(fit: Fit, patch: usize, tokens: [usize; 2], order: PixelOrder) -> Patching {
    let (merge, filter) = match fit {
        Fit::Stretch | Fit::Pad => (2, Filter::Bicubic),
        Fit::Square => (4, Filter::Bilinear),
        Fit::Fill => (3, Filter::Bicubic),
    };
    let pixels = tokens.map(|tokens| tokens * (merge * patch).pow(2));
    Patching { patch, merge, fit, filter, pixels, mean: [0.0; 3], deviation: [1.0 / 255.0; 3], order }
}

fn levels(patching: Patching, image: &Image) -> Vec<u64> {
    let mut levels = Vec::new();
    patching.cut(image, |_, patch| levels.extend(patch.iter().map(|level| level.round() as u64))).unwrap();
    levels
}

fn pattern([height, width]: [usize; 2]) -> Image {
    let pixel = |x: u32, y: u32| Rgb([0, 1, 2].map(|colour| (x * x / 7 + y * (x % 13 + colour) + 90 * colour) as u8));
    let mut file = Cursor::new(Vec::new());
    RgbImage::from_fn(width as u32, height as u32, pixel).write_to(&mut file, ImageFormat::Png).unwrap();
    Image::from_bytes(file.into_inner()).unwrap()
}

/// Compares patches with those of the publishers' processors. For images of more than `max_pixels`, only the grid is
/// compared.
fn compare_sizes(max_pixels: usize) {
    for line in fs::read_to_string(fixture("sizes.jsonl")).unwrap().lines() {
        let want: Value = serde_json::from_str(line).unwrap();
        let [tokens, size, grid] =
            ["tokens", "size", "grid"].map(|key| from_value::<[usize; 2]>(want[key].clone()).unwrap());
        let (fit, patch, order) = match want["tower"].as_str().unwrap() {
            "qwen" => (Fit::Stretch, 16, PixelOrder::ColourFirst),
            "glm" => (Fit::Pad, 14, PixelOrder::ColourFirst),
            "gemma3" => (Fit::Square, 14, PixelOrder::OneFrameColourLast),
            _ => (Fit::Fill, 16, PixelOrder::OneFrameColourLast),
        };
        let patching = patching(fit, patch, tokens, order);
        let canvas = fit.canvas(size, patching.merge * patch, patching.pixels);
        assert_eq!(canvas.grid, grid, "{line}");
        if (size[0] * size[1]).max(canvas.content[0] * canvas.content[1]) <= max_pixels {
            let weighed = levels(patching, &pattern(size)).into_iter().zip((0..251).cycle());
            assert_eq!(weighed.map(|(level, weight)| level * weight).sum::<u64>(), want["checksum"], "{line}");
        }
    }
}

#[test]
fn patches_are_those_of_the_publishers_processors() {
    compare_sizes(200_000);
}

#[test]
#[ignore = "it takes minutes without optimisation"]
fn so_are_those_of_large_images() {
    compare_sizes(usize::MAX);
}

#[test]
fn no_size_exceeds_the_limit() {
    for (fit, max_tokens) in [Fit::Stretch, Fit::Pad, Fit::Square, Fit::Fill]
        .into_iter()
        .flat_map(|fit| [1, 2, 7, 64].map(|max_tokens| (fit, max_tokens)))
    {
        for size in [[1, 1], [1, 200], [4000, 20], [50, 100], [999, 1001]] {
            let canvas = fit.canvas(size, 32, [max_tokens * 1024; 2]);
            assert!(
                (1..=max_tokens).contains(&canvas.tokens()) && !canvas.content.contains(&0),
                "{size:?}: {canvas:?}"
            );
        }
    }
}

#[test]
fn the_orders_of_pixels_are_transposes_of_each_other() {
    let image = pattern([8, 8]);
    let patching_in = |order| patching(Fit::Stretch, 4, [1, 1], order);
    let [one, first, last] = [PixelOrder::OneFrame, PixelOrder::ColourFirst, PixelOrder::ColourLast]
        .map(|order| levels(patching_in(order), &image));
    for (at, level) in first.into_iter().enumerate() {
        let patch = at / 96;
        let colour = at / 32 % 3;
        let frame = at / 16 % 2;
        let pixel = at % 16;
        assert_eq!(
            [one[(patch * 3 + colour) * 16 + pixel], last[((patch * 2 + frame) * 16 + pixel) * 3 + colour]],
            [level; 2]
        );
    }
}

#[test]
fn files_are_turned_and_blended_as_pillow_does() {
    for name in ["turned.webp", "clear.webp", "palette.png", "grey.png", "photo.jpg", "print.jpg"] {
        let path = fixture("files").join(name);
        let [got, want] = [&path, &path.with_extension("seen.png")].map(|path| Image::open(path).unwrap());
        assert_eq!((got.width(), got.height()), (want.width(), want.height()), "{name}");
        if !name.ends_with("jpg") {
            assert_eq!(got.digest().unwrap(), want.digest().unwrap(), "{name}");
        }
        // JPEG decoders may round differently.
        let [got, want] =
            [got, want].map(|image| levels(patching(Fit::Stretch, 4, [1, 99], PixelOrder::OneFrame), &image));
        assert!(got.iter().zip(want).all(|(got, want)| got.abs_diff(want) <= 3), "{name}");
    }
}

#[test]
fn damage_and_absurd_sizes_are_named() {
    let cause = |bytes: &[u8]| Image::from_bytes(bytes).and_then(|image| image.digest()).unwrap_err().to_string();
    for name in ["files/photo.jpg", "files/print.jpg", "files/clear.webp", "wide.png"] {
        let bytes = fs::read(fixture(name)).unwrap();
        for length in [20, bytes.len() * 3 / 4] {
            assert!(cause(&bytes[..length]).starts_with("the image is corrupt"), "{name} cut at {length}");
        }
    }
    assert!([&b""[..], b"GIF89a", b"<svg/>"].iter().all(|bytes| cause(bytes).contains("not a PNG, JPEG or WebP")));

    let mut jpeg = fs::read(fixture("files/photo.jpg")).unwrap();
    let size = 5 + jpeg.windows(2).position(|marker| marker == [0xFF, 0xC0]).unwrap();
    jpeg[size..size + 4].copy_from_slice(&[0xEA, 0x60, 0xEA, 0x60]);
    assert!(cause(&jpeg).contains("60000 × 60000 pixels"));
    jpeg[size..size + 4].copy_from_slice(&[0, 1, 0, 201]);
    assert!(cause(&jpeg).contains("at most 200 times"));
}
