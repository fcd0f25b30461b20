//! Builds a model together with a drafter from a second file, which the user named or which lies beside the model.

use tensorweld_formats::Checkpoint;
use tensorweld_models::{Drafter, Extras, Families, Model};

use crate::{Error, Result};

/// A model whose graph has a drafter from a second file.
pub(super) struct WithDrafter {
    /// The tensors of both files.
    pub checkpoint: Checkpoint,
    pub model: Model,
    pub drafter: Checkpoint,
}

/// Whether a file holds a drafter that becomes part of its model's graph. Any other is a whole draft model.
pub(crate) fn is_built_in(drafter: &Checkpoint) -> bool {
    drafter.is_mtp_head() || Drafter::of(drafter).is_some()
}

impl WithDrafter {
    /// The model must be known to build without the drafter, which is blamed for any failure.
    pub fn new(families: &Families, model: &Checkpoint, extras: Extras<'_>, drafter: Checkpoint) -> Result<Self> {
        let refusal = |why: &dyn std::fmt::Display| {
            Error::Model(format!("{} cannot draft for this model: {why}", drafter.path().display()))
        };
        let (checkpoint, built) = match Drafter::of(&drafter) {
            Some(kind) => (
                model.joined(&kind.prefix(), &drafter)?,
                families.build_with(model, Extras { mtp_head: false, drafter: Some(&drafter), ..extras }),
            ),
            None => {
                let both = model.with_mtp_head(&drafter)?;
                let built = families.build_with(&both, Extras { mtp_head: true, ..extras });
                (both, built)
            }
        };
        let model = built.map_err(|why| refusal(&why))?;
        if !model.has_built_in_drafter() {
            return Err(refusal(&format_args!("it has no MTP head in a form that {} reads", model.family)));
        }
        Ok(Self { checkpoint, model, drafter })
    }

    /// The first MTP head or assistant beside the model's file that fits it.
    pub fn find(families: &Families, model: &Checkpoint, extras: Extras<'_>) -> Option<Self> {
        for path in model.drafters() {
            let found = match Checkpoint::open(&path) {
                // A whole model may have such a name too.
                Ok(drafter) if !is_built_in(&drafter) => continue,
                Ok(drafter) => Self::new(families, model, extras, drafter),
                Err(why) => Err(why.into()),
            };
            match found {
                Ok(found) => {
                    tracing::info!("drafting with {}", path.display());
                    return Some(found);
                }
                Err(why) => tracing::warn!("a drafter is passed over: {why}"),
            }
        }
        None
    }
}
