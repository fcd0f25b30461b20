//! `tensorweld models`.
use anyhow::Result;
use serde_json::json;
use tensorweld::Registry;

use super::streams;

/// List the models in the cache, and the families that can be run
#[derive(clap::Args)]
pub struct Models {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Models {
    pub fn execute(self, registry: &Registry) -> Result<()> {
        #[cfg(feature = "hub")]
        let cached = tensorweld::hub::cached();
        #[cfg(not(feature = "hub"))]
        let cached = Vec::<(String, std::path::PathBuf)>::new();
        if self.json {
            let models = cached.iter().map(|(id, path)| json!({"id": id, "path": path.to_string_lossy()}));
            let families = registry
                .families()
                .map(|family| json!({"architecture": family.name, "model_types": family.model_types}));
            return streams::print_line(
                json!({"models": Vec::from_iter(models), "families": Vec::from_iter(families)}),
            );
        }
        let models: String = cached.iter().map(|(id, _)| format!("\n  {id}")).collect();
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
