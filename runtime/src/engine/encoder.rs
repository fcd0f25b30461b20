//! Runs a vision tower, and puts its vectors into the model's steps.

mod thread;

use std::time::Instant;

use tensorweld_codegen::Executor;
use tensorweld_graph::{Batch, PAGE_TOKENS};
use tensorweld_images::{Image, Patching};
use tensorweld_models::{PositionGrid, VisionTower};
use thread::EncoderThread;
pub(crate) use thread::Encoding;

use super::{Engine, Sequence};
use crate::pictures::{Pictures, Sight};
use crate::{Error, Result};

pub(crate) struct Encoder {
    pub sight: Sight,
    thread: EncoderThread,
}

/// What the encoder's thread owns.
struct LoadedTower {
    executor: Box<dyn Executor>,
    patching: Patching,
    positions: Option<PositionGrid>,
    row_width: usize,
}

impl Encoder {
    /// For images of up to `tokens`, which the executor has been compiled for unless it says otherwise.
    pub fn new(tower: &VisionTower, executor: Box<dyn Executor>, mut tokens: usize, context: usize) -> Result<Self> {
        if let Some(limit) = executor.limit().filter(|limit| limit.outputs < tokens.min(context)) {
            tracing::info!("images are scaled down to {} tokens, the most that the GPU's buffers hold", limit.outputs);
            tokens = limit.outputs;
        }
        let (patching, positions) = (tower.patching.within(tokens), tower.positions.clone());
        let sight = Sight { patching, has_coordinates: positions.is_some() };
        let mut tower = LoadedTower { executor, patching, positions, row_width: tower.model.graph.vector_width() };
        Ok(Self { sight, thread: EncoderThread::start(move |image| tower.encode(image))? })
    }
}

impl LoadedTower {
    /// A vector for each of an image's tokens. They depend on nothing else.
    fn encode(&mut self, image: &Image) -> Result<Vec<f32>> {
        let patching = self.patching;
        let mut batch = Batch::with_vectors(self.row_width);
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
        let vectors = ran
            .and_then(|()| self.executor.output(tensorweld_models::VisionTower::OUTPUT))
            .map_err(Error::compiling)?;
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
    /// Asks for the images among a sequence's next `tokens`, takes the vectors of those that are ready, and drops the
    /// vectors of those that it has read. It does not wait.
    pub fn look_ahead(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        let start = sequence.tokens.len();
        let Some(encoder) = &self.encoder else { return Ok(()) };
        for picture in &mut sequence.pictures.all {
            if picture.places.end <= start {
                (picture.vectors, picture.encoding) = (Vec::new(), None);
            } else if picture.places.start < start + tokens && picture.vectors.is_empty() {
                match &picture.encoding {
                    Some(encoding) => picture.vectors = encoding.take().transpose()?.unwrap_or_default(),
                    None => picture.encoding = Some(encoder.thread.submit(picture.image.clone())),
                }
            }
        }
        Ok(())
    }

    /// Blocks until the images that were asked for are ready.
    pub fn wait_for_images(&self) {
        self.encoder.iter().for_each(|encoder| encoder.thread.wait());
    }

    /// As [`look_ahead`](Self::look_ahead), but it waits until all those tokens can be read.
    pub(super) fn encode_images(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        self.look_ahead(sequence, tokens)?;
        if sequence.readable() < tokens {
            self.wait_for_images();
            self.look_ahead(sequence, tokens)?;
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
            trailer.copy_from_slice(&VisionTower::TRAILER);
        }
    }
}
