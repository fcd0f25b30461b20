//! The images of one text: where they lie, what stands for them among its tokens, and their RoPE coordinates.
//!
//! In a text, each place of an image holds a *stand-in*: an id beyond every vocabulary, hashed from the pixels. So the
//! prefix cache tells images apart without knowing of them.

use std::ops::Range;

use tensorweld_images::{Image, Patching};

use crate::engine::Encoding;
use crate::{Error, Result};

const STAND_IN: u32 = 1 << 31;
/// Of all images in one prompt. Each is decoded, however small its file and however few its tokens.
const MAX_PROMPT_PIXELS: u64 = 2_000_000_000;

pub(crate) fn is_stand_in(id: u32) -> bool {
    id >= STAND_IN
}

/// How a model sees images.
#[derive(Clone, Copy)]
pub(crate) struct Sight {
    pub patching: Patching,
    /// Whether its RoPE follows rows and columns.
    pub has_coordinates: bool,
}

#[derive(Clone)]
pub(crate) struct Picture {
    pub image: Image,
    pub places: Range<usize>,
    /// If the model's RoPE follows them.
    columns: Option<usize>,
    /// A row for each place, from when the first is read until the last is.
    pub vectors: Vec<f32>,
    /// From when its vectors are asked for.
    pub encoding: Option<Encoding>,
}

#[derive(Clone, Default)]
pub(crate) struct Pictures {
    /// In order.
    pub all: Vec<Picture>,
    /// The token of an image's place.
    pub pad: u32,
}

impl Pictures {
    /// Gives each image the next run of `pad` in `tokens`, and repeats a single one to fit. `marks` are lengths of
    /// `tokens`, and move with them. The text may take no more than `context` tokens.
    pub fn place(
        (sight, pad): (Sight, u32),
        images: &[Image],
        tokens: &mut Vec<u32>,
        marks: &mut [usize],
        context: usize,
    ) -> Result<Self> {
        let runs = || tokens.chunk_by(|&a, &b| a == pad && b == pad);
        let (count, places) = (images.len(), runs().filter(|run| run[0] == pad).count());
        if places != count {
            return Err(Error::InvalidOption(format!(
                "the prompt has places for {places} images, but {count} were given"
            )));
        }
        let pixels: u64 = images.iter().map(Image::pixel_count).sum();
        if pixels > MAX_PROMPT_PIXELS {
            return Err(Error::InvalidOption(format!(
                "the prompt's images have {pixels} pixels together; the limit is {MAX_PROMPT_PIXELS}"
            )));
        }
        let (mut all, mut length) = (Vec::<Picture>::new(), 0);
        for run in runs() {
            let Some(image) = images.get(all.len()).filter(|_| run[0] == pad) else {
                length += 1;
                continue;
            };
            let (canvas, given) = (sight.patching.canvas(image), run.len());
            let (places, nth) = (length..length + canvas.tokens(), all.len() + 1);
            if given != 1 && given != places.len() {
                let needed = places.len();
                return Err(Error::InvalidOption(format!("image {nth} takes {needed} tokens, but has {given} pads")));
            }
            marks.iter_mut().filter(|mark| **mark > length).for_each(|mark| *mark += places.len() - given);
            length = places.end;
            let columns = sight.has_coordinates.then_some(canvas.grid[1]);
            all.push(Picture { image: image.clone(), places, columns, vectors: Vec::new(), encoding: None });
        }
        if length > context {
            return Err(Error::ContextOverflow { needed: length, context });
        }
        let mut lengths = all.iter().map(|picture| picture.places.len());
        let repeated = runs().flat_map(|run| {
            std::iter::repeat_n(run[0], (run[0] == pad).then(|| lengths.next()).flatten().unwrap_or(1))
        });
        *tokens = repeated.collect();
        Ok(Self { all, pad })
    }

    /// The same tokens with stand-ins. This decodes each image that has not been yet.
    pub fn text(&self, tokens: &[u32]) -> Result<Vec<u32>> {
        let mut text = tokens.to_vec();
        for Picture { image, places, .. } in &self.all {
            let digest = image.digest()?;
            let ids = &mut text[places.clone()];
            let mut hash =
                blake3::Hasher::new().update(&digest).update(&(ids.len() as u64).to_le_bytes()).finalize_xof();
            hash.fill(bytemuck::cast_slice_mut(ids));
            ids.iter_mut().for_each(|id| *id |= STAND_IN);
        }
        Ok(text)
    }

    /// The token that an id of the text is to the model.
    pub fn token(&self, id: u32) -> u32 {
        if is_stand_in(id) { self.pad } else { id }
    }

    /// Sets the coordinates of the tokens from `first` on. All of an image has one time, from which its rows and columns
    /// count, and text resumes after the higher of them.
    pub fn locate(&self, first: usize, coordinates: &mut [[f32; 3]]) {
        let mut saved = 0;
        for (places, columns) in self.all.iter().filter_map(|picture| Some((&picture.places, picture.columns?))) {
            let time = places.start - saved;
            saved += places.len() - columns.max(places.len() / columns);
            for (position, own) in (first..).zip(&mut *coordinates).filter(|(position, _)| *position >= places.start) {
                let nth = position - places.start;
                let inside = [time, time + nth / columns, time + nth % columns];
                *own = if position < places.end { inside } else { [position - saved; 3] }.map(|it| it as f32);
            }
        }
    }
}
