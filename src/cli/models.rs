//! `tensorweld models`.
use anyhow::Result;
use indicatif::DecimalBytes;
use serde_json::json;
use tensorweld::Registry;

use super::streams;

/// List the models in the cache with their sizes, and the families that can be run
#[derive(clap::Args)]
pub struct Models {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Models {
    pub fn execute(self, registry: &Registry) -> Result<()> {
        #[cfg(feature = "hub")]
        let cached =
            Vec::from_iter(tensorweld::hub::list().into_iter().map(|model| (model.id, model.path, model.bytes)));
        #[cfg(not(feature = "hub"))]
        let cached = Vec::<(String, std::path::PathBuf, u64)>::new();
        if self.json {
            let models = cached
                .iter()
                .map(|(id, path, bytes)| json!({"id": id, "path": path.to_string_lossy(), "bytes": bytes}));
            let families = registry
                .families()
                .map(|family| json!({"architecture": family.name, "model_types": family.model_types}));
            return streams::print_line(
                json!({"models": Vec::from_iter(models), "families": Vec::from_iter(families)}),
            );
        }
        let models: String =
            cached.iter().map(|(id, _, bytes)| format!("\n  {:>10}  {id}", DecimalBytes(*bytes).to_string())).collect();
        let families: String = registry
            .families()
            .map(|family| format!("\n  {:12} {}", family.name, family.model_types.join(", ")))
            .collect();
        let models = if models.is_empty() { " none" } else { &models };
        streams::print_line(format_args!(
            "cached:{models}\nfamilies, by GGUF architecture and safetensors model type:{families}"
        ))
    }
}
