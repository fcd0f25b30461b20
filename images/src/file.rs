//! An image as its file holds it. Pixels take far more memory, so they exist only while they are needed.

use std::fmt;
use std::io::Cursor;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, Rgb, RgbImage};

use crate::{Error, Result};

const MAX_PIXELS: u64 = 100_000_000;
/// The largest ratio of the longer side to the shorter.
const MAX_RATIO: u64 = 200;
/// The limit on what a decoder holds besides pixels, such as a colour profile, which a small file can inflate to any
/// size.
const MAX_METADATA_BYTES: u64 = 32 << 20;
/// Decoding takes up to 12 bytes a pixel, so a process decodes larger images than this one at a time.
const MAX_CONCURRENT_PIXELS: u64 = 16_000_000;

/// A PNG, JPEG or WebP image of up to 100 million pixels. Clones share it.
///
/// It is turned as its EXIF data says, and blended onto white where it is transparent.
#[derive(Clone)]
pub struct Image(Arc<Contents>);

struct Contents {
    bytes: Vec<u8>,
    /// The height in pixels, once the image is turned as its EXIF data says.
    height: usize,
    width: usize,
    digest: OnceLock<[u8; 32]>,
}

fn explain(cause: impl Into<ImageError>) -> Error {
    Error(match cause.into() {
        ImageError::Unsupported(_) => "the image is not a PNG, JPEG or WebP of a kind that can be read".to_owned(),
        ImageError::Limits(cause) => format!("the image is too large: {cause}"),
        cause => format!("the image is corrupt: {}", cause.to_string().trim()),
    })
}

/// Whether a JPEG has its end marker. The leading segments are skipped, since one may hold a thumbnail with an end
/// marker of its own.
fn jpeg_has_end(bytes: &[u8]) -> bool {
    let mut rest = &bytes[2..];
    while let &[0xFF, 0xE0..=0xEF, high, low, ..] = rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).any(|marker| marker == [0xFF, 0xD9])
}

/// A decoder that has read the header, and how to turn what it decodes.
fn decoder(bytes: &[u8]) -> Result<(impl ImageDecoder, Orientation)> {
    let mut reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(explain)?;
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_METADATA_BYTES);
    reader.limits(limits);
    // Its decoder would make the rest grey.
    if reader.format() == Some(ImageFormat::Jpeg) && !jpeg_has_end(bytes) {
        return Err(Error("the image is corrupt: the file is cut off".to_owned()));
    }
    let mut decoder = reader.into_decoder().map_err(explain)?;
    let (width, height) = decoder.dimensions();
    let short = u64::from(width.min(height));
    let long = u64::from(width.max(height));
    if short * long > MAX_PIXELS {
        return Err(Error(format!("the image has {width} × {height} pixels; the limit is {MAX_PIXELS} in all")));
    } else if short == 0 || long > MAX_RATIO * short {
        return Err(Error(format!(
            "the image is {width} × {height}; a side may be at most {MAX_RATIO} times the other"
        )));
    }
    let orientation = decoder.orientation().map_err(explain)?;
    Ok((decoder, orientation))
}

impl Image {
    /// Reads a file, and checks all of it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let read = || {
            let image = Self::from_bytes(std::fs::read(&path).map_err(|cause| Error(cause.to_string()))?)?;
            image.digest().map(|_| image)
        };
        read().map_err(|cause| Error(format!("{}: {cause}", path.as_ref().display())))
    }

    /// Takes the bytes of a file, and checks only its header. Damage after that is found when a prompt is submitted.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let bytes = bytes.into();
        let ((width, height), orientation) =
            decoder(&bytes).map(|(decoder, orientation)| (decoder.dimensions(), orientation))?;
        let is_sideways = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        let [height, width] = if is_sideways { [width, height] } else { [height, width] }.map(|side| side as usize);
        Ok(Self(Arc::new(Contents { bytes, height, width, digest: OnceLock::new() })))
    }

    /// The image's height in pixels.
    pub fn height(&self) -> usize {
        self.0.height
    }

    /// The image's width in pixels.
    pub fn width(&self) -> usize {
        self.0.width
    }

    /// The image's height times its width.
    pub fn pixel_count(&self) -> u64 {
        self.height() as u64 * self.width() as u64
    }

    /// A hash of its pixels and their shape, however they were encoded.
    #[doc(hidden)]
    pub fn digest(&self) -> Result<[u8; 32]> {
        if let Some(digest) = self.0.digest.get() {
            return Ok(*digest);
        }
        let digest =
            blake3::Hasher::new().update(&(self.width() as u64).to_le_bytes()).update(&self.pixels()?).finalize();
        Ok(*self.0.digest.get_or_init(|| digest.into()))
    }

    /// Decodes the image, turns it upright, and blends it onto white.
    pub(crate) fn pixels(&self) -> Result<RgbImage> {
        static LARGE_DECODE: Mutex<()> = Mutex::new(());
        let is_large = self.pixel_count() > MAX_CONCURRENT_PIXELS;
        let _turn = is_large.then(|| LARGE_DECODE.lock().unwrap_or_else(PoisonError::into_inner));
        let (decoder, orientation) = decoder(&self.0.bytes)?;
        let mut image = DynamicImage::from_decoder(decoder).map_err(explain)?;
        image.apply_orientation(orientation);
        if !image.has_alpha() {
            return Ok(image.into_rgb8());
        }
        let image = image.into_rgba8();
        Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
            let [colour @ .., alpha] = image[(x, y)].0.map(u32::from);
            Rgb(colour.map(|level| ((level * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
        }))
    }
}

/// Images are equal if their files are.
impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.0.bytes == other.0.bytes
    }
}

impl Eq for Image {}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image({} × {})", self.width(), self.height())
    }
}
