//! Runs a vision tower, and puts its vectors into the model's steps.

use std::time::Instant;

use tensorweld_codegen::Executor;
use tensorweld_graph::{Batch, PAGE_TOKENS};
use tensorweld_images::Image;
use tensorweld_models::{PositionGrid, Tower};

use super::{Engine, Sequence};
use crate::pictures::{Pictures, Sight};
use crate::{Error, Result};

pub(crate) struct Encoder {
    executor: Box<dyn Executor>,
    pub sight: Sight,
    positions: Option<PositionGrid>,
    row_width: usize,
}

impl Encoder {
    /// For images of up to `tokens`, which the executor has been compiled for unless it says otherwise.
    pub fn new(tower: &Tower, executor: Box<dyn Executor>, mut tokens: usize, context: usize) -> Self {
        if let Some(limit) = executor.limit().filter(|limit| limit.outputs < tokens.min(context)) {
            tracing::info!("images are scaled down to {} tokens, the most that the GPU's buffers hold", limit.outputs);
            tokens = limit.outputs;
        }
        let (patching, positions) = (tower.patching.within(tokens), tower.positions.clone());
        let sight = Sight { patching, has_coordinates: positions.is_some() };
        Self { executor, sight, positions, row_width: tower.model.graph.vector_width() }
    }

    /// A vector for each of an image's tokens. They depend on nothing else.
    fn encode(&mut self, image: &Image) -> Result<Vec<f32>> {
        let (patching, mut batch) = (self.sight.patching, Batch::with_vectors(self.row_width));
        let (canvas, start) = (patching.canvas(image), Instant::now());
        let patches = canvas.tokens() * patching.window();
        let pages = Vec::from_iter(0..patches.div_ceil(PAGE_TOKENS) as u32);
        batch.push(0, 0, &vec![0; patches], &pages, canvas.tokens());

        let position =
            self.positions.as_ref().map(|grid| grid.stretched(canvas.grid.map(|side| side * patching.merge)));
        let mut nth = 0;
        patching.cut(image, |place, pixels| {
            batch.coordinates_mut()[nth] = [0.0, place[0] as f32, place[1] as f32];
            let (own, rest) = batch.vector_mut(nth).split_at_mut(pixels.len());
            own.copy_from_slice(pixels);
            position.iter().for_each(|write| write(place, rest));
            nth += 1;
        })?;
        let ran = self.executor.reserve(1, pages.len()).and_then(|()| self.executor.run(&batch));
        let vectors = ran.and_then(|()| self.executor.output(0)).map_err(Error::compiling)?;
        if !vectors.iter().all(|x| x.is_finite()) {
            return Err(Error::Model(
                "the vision tower gave NaN or infinite vectors; its weights may be damaged".into(),
            ));
        }
        tracing::debug!("encoded an image as {} tokens in {:.3} s", canvas.tokens(), start.elapsed().as_secs_f64());
        Ok(vectors.to_vec())
    }
}

impl Engine {
    /// Encodes the images among a sequence's next `tokens`, and drops the vectors of those that it has read.
    pub fn look_ahead(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        let (start, Some(encoder)) = (sequence.tokens.len(), &mut self.encoder) else { return Ok(()) };
        for picture in &mut sequence.pictures.all {
            if picture.places.end <= start {
                picture.vectors = Vec::new();
            } else if picture.places.start < start + tokens && picture.vectors.is_empty() {
                picture.vectors = encoder.encode(&picture.image)?;
            }
        }
        Ok(())
    }
}

/// Gives the last segment of a batch its coordinates, and the vectors of its images.
pub(super) fn show(batch: &mut Batch, pictures: &Pictures) {
    let Some(positions) = batch.segments().last().map(|segment| segment.positions()) else { return };
    pictures.locate(positions.start, batch.coordinates_mut());
    for picture in &pictures.all {
        let (places, width) = (&picture.places, picture.vectors.len() / picture.places.len());
        for position in positions.start.max(places.start)..positions.end.min(places.end) {
            let (vector, trailer) = batch.vector_mut(position - positions.start).split_at_mut(width);
            vector.copy_from_slice(&picture.vectors[(position - places.start) * width..][..width]);
            trailer.copy_from_slice(&Tower::TRAILER);
        }
    }
}
