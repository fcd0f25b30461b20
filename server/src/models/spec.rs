//! What a server is told of each of its models.

use tensorweld_runtime::{Model, Sampling};

/// Loads a model, or says why it cannot. It is called each time that the model is needed and is not in memory.
pub type LoadModel = Box<dyn Fn() -> Result<Model, String> + Send + Sync>;

/// A model that a server offers.
pub struct ModelSpec {
    /// The ids under which it is listed. There is at least one, and no other model has them.
    pub names: Vec<String>,
    /// The names of its LoRA adapters, each of which is listed as a model of its own.
    pub adapters: Vec<String>,
    /// The sampling of a request that sets none.
    pub sampling: Sampling,
    /// The context that it will have, to be listed while it is not in memory.
    pub context: Option<usize>,
    /// The memory that it may take while it is loaded. `load` must keep it within these.
    pub reservations: Vec<Reservation>,
    /// Loads it.
    pub load: LoadModel,
}

/// A model's part of one device's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    /// The name of the device. Models are in memory together while their parts of each device fit its budget.
    pub device: String,
    /// The size of the part.
    pub bytes: u64,
    /// What all models may take of the device together.
    pub budget: u64,
}
