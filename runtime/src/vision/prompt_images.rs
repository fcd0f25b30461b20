//! The images of one prompt: where they lie, what stands for them among its tokens, and their M-RoPE coordinates.
//!
//! In a token sequence, each position of an image holds a *placeholder*: an id beyond every vocabulary, hashed from the
//! pixels. So the prefix cache tells images apart without knowing of them.

use std::ops::Range;

use tensorweld_graph::Batch;
use tensorweld_images::{Image, Patching};
use tensorweld_models::VisionTower;

use super::thread::PendingEmbeddings;
use crate::{Error, Result};

/// The bit that every placeholder has, and no token id.
const PLACEHOLDER_BIT: u32 = 1 << 31;
/// The most pixels in all the images of one prompt. Each is decoded, however small its file and however few its tokens.
const MAX_PROMPT_PIXELS: u64 = 2_000_000_000;

/// Whether an id of a token sequence stands for a part of an image.
pub(crate) fn is_placeholder(id: u32) -> bool {
    id >= PLACEHOLDER_BIT
}

/// How a model turns an image into tokens.
#[derive(Clone, Copy)]
pub(crate) struct VisionConfig {
    pub patching: Patching,
    /// Whether the model's RoPE follows an image's rows and columns.
    pub has_mrope: bool,
    /// Whether an image's tokens see each other both ways, so that no forward pass may end among them.
    pub is_bidirectional: bool,
    /// See [`VisionTower::stand_in_token`].
    pub stand_in_token: Option<u32>,
}

/// One image at its place in a prompt.
#[derive(Clone)]
pub(crate) struct PromptImage {
    pub image: Image,
    /// The positions of its tokens in the sequence.
    pub positions: Range<usize>,
    /// The number of tokens in each of its rows, if the model has M-RoPE.
    columns: Option<usize>,
    /// A row for each of its tokens, from when they are encoded until the last has been prefilled.
    pub embeddings: Vec<f32>,
    /// The request to the encoder, once that has been made.
    pub pending: Option<PendingEmbeddings>,
}

/// The images of one prompt.
#[derive(Clone, Default)]
pub(crate) struct PromptImages {
    /// The images, by ascending position.
    pub all: Vec<PromptImage>,
    /// The model's image token, which a prompt has at each position of an image.
    pub image_token: u32,
    /// The token that the model is given there.
    input_token: u32,
    /// See [`VisionConfig::is_bidirectional`].
    is_bidirectional: bool,
}

impl PromptImages {
    /// Gives each image the next run of `image_token` in `tokens`. A run of one is repeated to fit its image.
    ///
    /// `boundaries` are positions in `tokens`, and move with them. The result may have at most `context` tokens.
    pub fn expand(
        config: VisionConfig,
        image_token: u32,
        images: &[Image],
        tokens: &mut Vec<u32>,
        boundaries: &mut [usize],
        context: usize,
    ) -> Result<Self> {
        // Each run is one ordinary token, or consecutive image tokens.
        let runs = || tokens.chunk_by(|&a, &b| a == image_token && b == image_token);
        let places = runs().filter(|run| run[0] == image_token).count();
        if places != images.len() {
            let given = images.len();
            return Err(Error::InvalidOption(format!(
                "the prompt has places for {places} images, but {given} were given"
            )));
        }
        let pixels: u64 = images.iter().map(Image::pixel_count).sum();
        if pixels > MAX_PROMPT_PIXELS {
            return Err(Error::InvalidOption(format!(
                "the prompt's images have {pixels} pixels together; the limit is {MAX_PROMPT_PIXELS}"
            )));
        }

        let mut all = Vec::<PromptImage>::new();
        let mut length = 0;
        for run in runs() {
            let Some(image) = images.get(all.len()).filter(|_| run[0] == image_token) else {
                length += 1;
                continue;
            };
            let canvas = config.patching.canvas(image);
            let needed = canvas.tokens();
            let given = run.len();
            if given != 1 && given != needed {
                let nth = all.len() + 1;
                return Err(Error::InvalidOption(format!("image {nth} takes {needed} tokens, but has {given} pads")));
            }
            for boundary in boundaries.iter_mut().filter(|boundary| **boundary > length) {
                *boundary += needed - given;
            }
            all.push(PromptImage {
                image: image.clone(),
                positions: length..length + needed,
                columns: config.has_mrope.then_some(canvas.grid[1]),
                embeddings: Vec::new(),
                pending: None,
            });
            length += needed;
        }
        if length > context {
            return Err(Error::ContextOverflow { needed: length, context });
        }

        let mut image_lengths = all.iter().map(|image| image.positions.len());
        let expanded = runs().flat_map(|run| {
            let repeats = if run[0] == image_token { image_lengths.next().unwrap_or(1) } else { 1 };
            std::iter::repeat_n(run[0], repeats)
        });
        *tokens = expanded.collect();
        let input_token = config.stand_in_token.unwrap_or(image_token);
        Ok(Self { all, image_token, input_token, is_bidirectional: config.is_bidirectional })
    }

    /// Returns `tokens` with placeholders at the images' positions. This decodes each image that has not been yet.
    pub fn with_placeholders(&self, tokens: &[u32]) -> Result<Vec<u32>> {
        let mut tokens = tokens.to_vec();
        for PromptImage { image, positions, .. } in &self.all {
            let ids = &mut tokens[positions.clone()];
            let mut hasher = blake3::Hasher::new();
            hasher.update(&image.digest()?).update(&(ids.len() as u64).to_le_bytes());
            hasher.finalize_xof().fill(bytemuck::cast_slice_mut(ids));
            for id in ids {
                *id |= PLACEHOLDER_BIT;
            }
        }
        Ok(tokens)
    }

    /// The token that the prompt has for an id of the sequence: the image token, if it is a placeholder.
    pub fn model_token(&self, id: u32) -> u32 {
        if is_placeholder(id) { self.image_token } else { id }
    }

    /// The token that a forward pass takes for an id of the sequence.
    pub fn input_token(&self, id: u32) -> u32 {
        if is_placeholder(id) { self.input_token } else { id }
    }

    /// The positions of each image whose tokens see each other both ways.
    fn bidirectional(&self) -> impl Iterator<Item = &Range<usize>> {
        self.all.iter().filter(|_| self.is_bidirectional).map(|image| &image.positions)
    }

    /// The positions of the bidirectional image that has a token at `position`, if there is one.
    pub fn bidirectional_at(&self, position: usize) -> Option<&Range<usize>> {
        self.bidirectional().find(|image| image.contains(&position))
    }

    /// The greatest length, up to `length`, at which a forward pass may leave the sequence.
    pub fn last_break(&self, length: usize) -> usize {
        self.bidirectional_at(length).map_or(length, |image| image.start)
    }

    /// Refuses to give every token's logits if a bidirectional image has more than the `max_rows` of a forward pass.
    pub fn check_logits_fit(&self, max_rows: usize) -> Result<()> {
        match self.bidirectional().map(Range::len).find(|&tokens| tokens > max_rows) {
            Some(tokens) => Err(Error::InvalidOption(format!(
                "the logits of an image's {tokens} tokens must come from one forward pass, and this device gives \
                 {max_rows} rows at most; use the CPU"
            ))),
            None => Ok(()),
        }
    }

    /// Sets the M-RoPE coordinates of the tokens from position `first` on. All of an image has one time, from which its
    /// rows and columns count, and text resumes after the higher of them.
    pub fn set_coordinates(&self, first: usize, coordinates: &mut [[f32; 3]]) {
        // How far the time lags behind the position, because earlier images took more tokens than time.
        let mut lag = 0;
        for PromptImage { positions, columns, .. } in &self.all {
            let Some(columns) = *columns else { continue };
            let time = positions.start - lag;
            lag += positions.len() - columns.max(positions.len() / columns);
            for (position, own) in (first..).zip(&mut *coordinates) {
                let Some(offset) = position.checked_sub(positions.start) else { continue };
                let in_image = [time, time + offset / columns, time + offset % columns];
                let axes = if position < positions.end { in_image } else { [position - lag; 3] };
                *own = axes.map(|axis| axis as f32);
            }
        }
    }

    /// Gives the last segment of a batch its coordinates, and the embeddings of the images that it covers.
    pub fn fill_last_segment(&self, batch: &mut Batch) {
        let Some(segment) = batch.segments().last().map(|segment| segment.positions()) else { return };
        self.set_coordinates(segment.start, batch.coordinates_mut());
        for image in self.bidirectional().filter(|image| image.start < segment.end && segment.start < image.end) {
            batch.mark_image(image.clone());
        }
        for PromptImage { positions, embeddings, .. } in &self.all {
            let hidden_size = embeddings.len() / positions.len();
            for position in segment.start.max(positions.start)..segment.end.min(positions.end) {
                let (embedding, trailer) = batch.vector_mut(position - segment.start).split_at_mut(hidden_size);
                embedding.copy_from_slice(&embeddings[(position - positions.start) * hidden_size..][..hidden_size]);
                trailer.copy_from_slice(&VisionTower::TRAILER);
            }
        }
    }
}
