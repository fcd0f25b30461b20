//! Describes the models of the command line to the server.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use tensorweld::{ChatTemplate, LoadOptions, ModelFile, adapter_name};
use tensorweld_server::{LoadModel, ModelSpec};

use super::sharing::{self, Share};
use crate::cli::progress;
use crate::cli::sampling::SamplingArgs;

/// A model that the command line names.
pub struct Offer {
    pub names: Vec<String>,
    pub file: ModelFile,
    /// The source of the template that replaces its own.
    pub template: Option<String>,
    pub options: LoadOptions,
}

impl Offer {
    fn adapters(&self) -> Vec<String> {
        self.options.adapters.iter().map(adapter_name).collect()
    }
}

/// Refuses a name that would not tell requests' models and adapters apart.
fn check_names(offers: &[Offer]) -> Result<()> {
    let mut names = HashSet::new();
    for name in offers.iter().flat_map(|offer| [offer.names.clone(), offer.adapters()]).flatten() {
        let is_new = names.insert(name.clone());
        ensure!(is_new, "two models are named {name}; rename a file, or give the first another --name");
    }
    Ok(())
}

/// The only model of a server. It has the whole budget, and is loaded once.
pub fn alone(offer: Offer, sampling: &SamplingArgs) -> Result<ModelSpec> {
    let adapters = offer.adapters();
    if !adapters.is_empty() {
        check_names(std::slice::from_ref(&offer))?;
    }
    let Offer { names, file, options, .. } = offer;
    file.tokenizer()?;
    let sampling = sampling.over(file.sampling()?)?;
    let load = move || file.clone().load_with_progress(&options, progress::loading()).map_err(describe);
    Ok(ModelSpec { names, adapters, sampling, context: None, reservations: Vec::new(), load: Box::new(load) })
}

/// Models that share the budget. Whatever their headers can show to be wrong is found now.
pub fn together(offers: Vec<Offer>, sampling: &SamplingArgs) -> Result<Vec<ModelSpec>> {
    check_names(&offers)?;
    let inspect = |offer: &Offer| {
        let info = sharing::fitting_info(&offer.file, &offer.options).with_context(|| offer.names[0].clone())?;
        Ok((offer.options.clone(), info))
    };
    let shares = sharing::divide(&offers.iter().map(inspect).collect::<Result<Vec<_>>>()?);
    let spec = |(offer, share): (Offer, Share)| {
        let name = offer.names[0].clone();
        with_share(offer, share, sampling).context(name)
    };
    offers.into_iter().zip(shares).map(spec).collect()
}

fn with_share(offer: Offer, share: Share, sampling: &SamplingArgs) -> Result<ModelSpec> {
    offer.file.tokenizer()?;
    Ok(ModelSpec {
        sampling: sampling.over(offer.file.sampling()?)?,
        context: Some(sharing::fitting_info(&offer.file, &share.options)?.context),
        reservations: share.reservations,
        load: reopening(&offer, share.options),
        adapters: offer.adapters(),
        names: offer.names,
    })
}

/// Opens the file anew for each load, so that an unloaded model keeps neither its mapping nor its tokenizer.
fn reopening(offer: &Offer, options: LoadOptions) -> LoadModel {
    let path = offer.file.path().to_owned();
    let template = offer.template.clone();
    Box::new(move || {
        let mut file = ModelFile::open(&path).map_err(describe)?;
        if let Some(template) = &template {
            file.set_chat_template(ChatTemplate::new(template).map_err(describe)?);
        }
        file.load_with_progress(&options, progress::loading()).map_err(describe)
    })
}

fn describe(error: impl Into<anyhow::Error>) -> String {
    format!("{:#}", error.into())
}
