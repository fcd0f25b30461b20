//! Runs a vision tower, on a thread of its own.

use std::ops::Range;
use std::time::Instant;

use tensorweld_codegen::Executor;
use tensorweld_graph::{Batch, PAGE_TOKENS};
use tensorweld_images::{Image, Patching};
use tensorweld_models::{PositionTable, VisionTower};

use super::chunks::{Pacer, run_in_chunks};
use super::thread::EncoderThread;
use super::{PromptImages, VisionConfig};
use crate::{Error, Result};

/// A loaded vision tower, which encodes images while the model's forward passes go on.
pub(crate) struct VisionEncoder {
    pub config: VisionConfig,
    thread: EncoderThread,
}

/// What the encoder's thread owns.
struct LoadedTower {
    executor: Box<dyn Executor>,
    /// The number of its fused steps.
    steps: usize,
    patching: Patching,
    positions: Option<PositionTable>,
    /// The floats that the tower takes for each patch: its pixels, and then any position embedding.
    input_dim: usize,
}

impl VisionEncoder {
    /// Starts the thread, for images of up to `max_tokens` tokens, or fewer if that is the executor's limit.
    pub fn new(
        tower: &VisionTower,
        executor: Box<dyn Executor>,
        steps: usize,
        mut max_tokens: usize,
        context: usize,
        is_bidirectional: bool,
    ) -> Result<Self> {
        if let Some(limit) = executor.limit().filter(|limit| limit.outputs < max_tokens.min(context)) {
            tracing::info!("images are scaled down to {} tokens, the most that the GPU's buffers hold", limit.outputs);
            max_tokens = limit.outputs;
        }
        let patching = tower.patching.within(max_tokens)?;
        let positions = tower.positions.clone();
        let config = VisionConfig {
            patching,
            has_mrope: tower.has_mrope,
            is_bidirectional,
            stand_in_token: tower.stand_in_token,
        };
        let mut tower =
            LoadedTower { executor, steps, patching, positions, input_dim: tower.model.graph.vector_width() };
        Ok(Self { config, thread: EncoderThread::start(move |image, pacer| tower.encode(image, pacer))? })
    }

    /// Asks for the embeddings of the images that reach into the `upcoming` positions, takes those that are ready, and
    /// drops those of images that lie before. It does not wait.
    pub fn prefetch(&self, images: &mut PromptImages, upcoming: Range<usize>) -> Result<()> {
        for image in &mut images.all {
            if image.positions.end <= upcoming.start {
                image.embeddings = Vec::new();
                image.pending = None;
            } else if image.positions.start < upcoming.end && image.embeddings.is_empty() {
                match &image.pending {
                    Some(pending) => image.embeddings = pending.take().transpose()?.unwrap_or_default(),
                    None => image.pending = Some(self.thread.submit(image.image.clone())),
                }
            }
        }
        Ok(())
    }

    /// Has the encoder leave this share of the time to the model's decoding, from now on.
    pub fn set_decode_share(&self, share: f64) {
        self.thread.set_decode_share(share);
    }

    /// Blocks until every image that was asked for is encoded.
    pub fn wait(&self) {
        self.thread.set_decode_share(0.0);
        self.thread.wait();
    }
}

impl LoadedTower {
    /// Returns an embedding for each of an image's tokens. They depend on nothing but the image.
    fn encode(&mut self, image: &Image, pacer: &dyn Pacer) -> Result<Vec<f32>> {
        let started = Instant::now();
        let patching = self.patching;
        let canvas = patching.canvas(image);
        let patches = canvas.tokens() * patching.window();
        let pages = Vec::from_iter(0..patches.div_ceil(PAGE_TOKENS) as u32);
        let mut batch = Batch::with_vectors(self.input_dim);
        batch.push(0, 0, &vec![0; patches], &pages, canvas.tokens());

        let patch_grid = canvas.grid.map(|side| side * patching.merge);
        let write_position = self.positions.as_ref().map(|table| table.for_image(patch_grid));
        let mut patch = 0;
        patching.cut(image, |[row, column], pixels| {
            batch.coordinates_mut()[patch] = [0.0, row as f32, column as f32];
            let (pixel_part, position_part) = batch.vector_mut(patch).split_at_mut(pixels.len());
            pixel_part.copy_from_slice(pixels);
            if let Some(write) = &write_position {
                write([row, column], position_part);
            }
            patch += 1;
        })?;

        self.executor.reserve(1, pages.len()).map_err(Error::from_backend)?;
        run_in_chunks(self.steps, pacer, |steps| self.executor.run_chunk(&batch, steps).map_err(Error::from_backend))?;
        let embeddings = self.executor.output(VisionTower::OUTPUT).map_err(Error::from_backend)?;
        if !embeddings.iter().all(|x| x.is_finite()) {
            return Err(Error::Model(
                "the vision tower gave NaN or infinite vectors; its weights may be damaged".into(),
            ));
        }
        tracing::debug!("encoded an image as {} tokens in {:.3} s", canvas.tokens(), started.elapsed().as_secs_f64());
        Ok(embeddings.to_vec())
    }
}
