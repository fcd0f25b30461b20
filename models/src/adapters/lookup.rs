//! Finds what one adapter adds to each site, whichever kinds of file the adapter and the model are, and however each
//! of them fuses or orders its matrices.

use std::collections::{HashMap, HashSet};

use tensorweld_formats::{Adapter, Container, LowRank};
use tensorweld_graph::{Weights, bail, ensure};

use super::sites::{Site, SiteKind};
use crate::names::Names;
use crate::{Family, Reordering, Result, Source};

/// The matrices that some files stack in one. The parts after the first are equally large.
const FUSED: [(&str, &[&str]); 8] = [
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_a", &["attn_q_a", "attn_kv_a_mqa"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ffn_gate_up_exps", &["ffn_gate_exps", "ffn_up_exps"]),
    ("ffn_up", &["ffn_gate", "ffn_up"]),
    ("ffn_up_shexp", &["ffn_gate_shexp", "ffn_up_shexp"]),
    ("qk_proj", &["q_proj", "k_proj"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
];

/// Parts of the names of the modules that only images pass through, and of those that nothing here runs.
const IMAGE_MODULES: [&str; 5] = ["visual", "vision_tower", "vision_model", "multi_modal_projector", "embed_vision"];
const AUDIO_MODULES: [&str; 2] = ["audio_tower", "embed_audio"];

pub(super) struct Lookup<'a> {
    pub adapter: &'a Adapter,
    source: &'a Source<'a>,
    reorderings: &'a [Reordering],
    /// How the adapter names its modules, if it is PEFT's.
    names: Option<Names>,
    /// The modules that the current attempt at a site has read.
    read: Vec<String>,
    used: HashSet<String>,
    /// For each module that was tried for a site and did not fit it, that site's name and shape.
    misfits: HashMap<String, (String, [usize; 3])>,
}

impl<'a> Lookup<'a> {
    pub fn new(
        adapter: &'a Adapter,
        family: &Family,
        source: &'a Source<'a>,
        reorderings: &'a [Reordering],
    ) -> Result<Self> {
        if let Some(architecture) = adapter.architecture() {
            let fits = architecture == family.name || family.other_architectures.contains(&architecture);
            let path = adapter.path().display();
            ensure!(fits, "{path} is an adapter for {architecture:?} models, and this one is {:?}", family.name);
        }
        let is_peft = adapter.container() == Container::Safetensors;
        let names = is_peft.then(|| family.names(adapter));
        Ok(Self {
            adapter,
            source,
            reorderings,
            names,
            read: Vec::new(),
            used: HashSet::new(),
            misfits: HashMap::new(),
        })
    }

    /// What the adapter adds to a site, which may be nothing.
    pub fn update(&mut self, site: &Site) -> Result<LowRank> {
        for attempt in [Self::whole, Self::cut_from_fused, Self::cut_from_latent_expansion] {
            let update = attempt(self, site)?;
            if let Some(update) = self.settle(site, update) {
                return Ok(update);
            }
        }
        self.joined_from_parts(site)
    }

    /// Keeps an attempt's update if it fits the site, and notes what became of the modules that it read.
    fn settle(&mut self, site: &Site, update: Option<LowRank>) -> Option<LowRank> {
        let update = update.filter(|update| update.shape() == site.shape);
        for module in self.read.drain(..) {
            if update.is_some() {
                self.used.insert(module);
            } else {
                self.misfits.entry(module).or_insert_with(|| (site.name.clone(), site.shape));
            }
        }
        update
    }

    /// The update of the site's own matrix. A model may see a matrix as a stack of its rows.
    fn whole(&mut self, site: &Site) -> Result<Option<LowRank>> {
        let [matrices, outputs, inputs] = site.shape;
        let is_unsplit = |update: &LowRank| update.shape() == [1, matrices * outputs, inputs];
        let update = self.converted(&site.name, site)?;
        Ok(update.map(|update| if is_unsplit(&update) { update.split_rows(matrices) } else { update }))
    }

    /// The site's rows of the update of a fused matrix.
    fn cut_from_fused(&mut self, site: &Site) -> Result<Option<LowRank>> {
        let outputs = site.shape[1];
        if let Some((fused, first_row)) = &site.fused_in {
            let rows = self.source.find(&format!("{fused}.weight"))?.shape.padded()[1];
            let update = self.converted(fused, site)?.filter(|update| update.outputs == rows);
            return Ok(update.map(|update| update.gather_rows(*first_row..first_row + outputs)));
        }
        let (scope, name) = split_scope(&site.name);
        let fusion =
            FUSED.iter().find_map(|&(fused, parts)| Some((fused, parts, parts.iter().position(|&part| part == name)?)));
        let Some((fused, parts, nth)) = fusion else { return Ok(None) };
        let Some(update) = self.converted(&format!("{scope}{fused}"), site)? else { return Ok(None) };
        let start = first_row_of_part(fused, parts, nth, outputs, update.outputs);
        Ok(start.map(|start| update.gather_rows(start..start + outputs)))
    }

    /// MLA's two stacks are cut from one matrix, which has each head's rows for keys and then those for values. The
    /// model multiplies by the transpose of the former.
    fn cut_from_latent_expansion(&mut self, site: &Site) -> Result<Option<LowRank>> {
        let (scope, name @ ("attn_k_b" | "attn_v_b")) = split_scope(&site.name) else { return Ok(None) };
        let is_keys = name == "attn_k_b";
        let [heads, outputs, inputs] = site.shape;
        let own_rows = if is_keys { inputs } else { outputs };
        let fits = |update: &LowRank| matches!(update.shape(), [1, rows, _] if rows.is_multiple_of(heads) && rows / heads > own_rows);
        let Some(update) = self.converted(&format!("{scope}attn_kv_b"), site)?.filter(fits) else { return Ok(None) };
        let by_head = update.split_rows(heads);
        let rows = by_head.outputs;
        Ok(Some(if is_keys {
            by_head.gather_rows(0..own_rows).transposed()
        } else {
            by_head.gather_rows(rows - own_rows..rows)
        }))
    }

    /// The sum of the updates of those matrices that the site stacks in one.
    fn joined_from_parts(&mut self, site: &Site) -> Result<LowRank> {
        let mut joined = LowRank::zero(site.shape);
        let (scope, name) = split_scope(&site.name);
        let Some((fused, parts)) = FUSED.iter().find(|(fused, _)| *fused == name) else { return Ok(joined) };
        for (nth, part) in parts.iter().enumerate() {
            let placed = self.converted(&format!("{scope}{part}"), site)?.and_then(|update| {
                let start = first_row_of_part(fused, parts, nth, update.outputs, joined.outputs)?;
                let rows = start..start + update.outputs;
                Some(update.scatter_rows(rows, joined.outputs))
            });
            if let Some(update) = self.settle(site, placed) {
                joined.add(update);
            }
        }
        Ok(joined)
    }

    /// The update of the matrix with this GGUF name, in the order that the model's file has.
    fn converted(&mut self, full_name: &str, site: &Site) -> Result<Option<LowRank>> {
        let (scope, name) = split_scope(full_name);
        let is_in_gguf_order = self.source.is_gguf();
        if self.names.is_some() {
            // A folder may be split as it is opened, but it keeps its order.
            let applies = |rule: &&Reordering| rule.name == name && (is_in_gguf_order || rule.original != name);
            if let Some(rule) = self.reorderings.iter().find(applies) {
                let original = self.stored(&format!("{scope}{}", rule.original), site)?;
                if original.is_some() || rule.original == name {
                    return Ok(original.and_then(|update| rule.apply(update)));
                }
            }
            return self.stored(full_name, site);
        }
        let mut sum: Option<LowRank> = None;
        let applies = |rule: &&Reordering| rule.original == name && (!is_in_gguf_order || rule.name != name);
        for rule in self.reorderings.iter().filter(applies) {
            let Some(stored) = self.stored(&format!("{scope}{}", rule.name), site)? else { continue };
            match (rule.undo(stored), &mut sum) {
                (Some(update), Some(sum)) if update.shape() == sum.shape() => sum.add(update),
                (Some(update), None) => sum = Some(update),
                _ => return Ok(None),
            }
        }
        if sum.is_some() { Ok(sum) } else { self.stored(full_name, site) }
    }

    /// The update of the matrix with this GGUF name, in the order that the adapter has.
    fn stored(&mut self, name: &str, site: &Site) -> Result<Option<LowRank>> {
        for module in self.module_names(name) {
            if let Some(update) = self.read_module(module.clone())? {
                return Ok(Some(update));
            }
            if site.kind == SiteKind::Stack
                && let Some(update) = self.read_experts(&module, site.shape[0])?
            {
                return Ok(Some(update));
            }
        }
        Ok(None)
    }

    /// The names that the adapter may have for the matrix with this GGUF name.
    fn module_names(&self, name: &str) -> Vec<String> {
        let Some(names) = &self.names else { return vec![name.to_owned()] };
        let candidates = names.candidates(&format!("{name}.weight"));
        candidates.iter().map(|tensor| tensor.strip_suffix(".weight").unwrap_or(tensor).to_owned()).collect()
    }

    fn read_module(&mut self, module: String) -> Result<Option<LowRank>> {
        let update = self.adapter.update(&module)?;
        self.read.extend(update.is_some().then_some(module));
        Ok(update)
    }

    /// Stacks the updates of experts that are modules of their own, `P.experts.N.REST`. Some may have none.
    fn read_experts(&mut self, stack_name: &str, count: usize) -> Result<Option<LowRank>> {
        let Some((layer, rest)) = stack_name.split_once(".experts.") else { return Ok(None) };
        let mut stack: Option<LowRank> = None;
        for expert in 0..count {
            let Some(update) = self.read_module(format!("{layer}.experts.{expert}.{rest}"))? else { continue };
            let stack = stack.get_or_insert_with(|| LowRank::zero([count, update.outputs, update.inputs]));
            if update.shape() != [1, stack.outputs, stack.inputs] {
                return Ok(None);
            }
            stack.matrices[expert] = update.matrices.concat();
        }
        Ok(stack)
    }

    /// Refuses the adapter if no site took one of its modules, or if it was trained with another vocabulary.
    pub fn check_all_used(&self) -> Result<()> {
        let vocabulary = self.source.find("token_embd.weight")?.shape.axes()[0];
        for copy in self.adapter.base_copies() {
            let is_same = copy.shape.first() == Some(&vocabulary) && self.used.contains(&copy.name);
            let name = copy.name.escape_debug();
            ensure!(is_same, "it replaces the weight of {name} by one of {:?}, which is not supported", copy.shape);
        }
        for module in self.adapter.modules().filter(|&module| !self.used.contains(module)) {
            let tensor = self.adapter.tensor_name(module).escape_debug();
            let is_part_of = |parts: &[&str]| module.split('.').any(|part| parts.contains(&part));
            if let Some((site, shape)) = self.misfits.get(module) {
                let found = self.adapter.update(module)?.map_or([0; 3], |update| update.shape());
                let [found, expected] = [&found, shape].map(|shape| &shape[usize::from(shape[0] == 1)..]);
                bail!("{tensor} is for a matrix of {found:?}, but {site} is {expected:?}; is it for another model?");
            } else if is_part_of(&IMAGE_MODULES) {
                let sees_images = self.source.sees_images();
                ensure!(!sees_images, "{tensor} is for the vision tower, which takes no adapters; pass --no-mmproj");
            } else if !is_part_of(&AUDIO_MODULES) && !self.is_never_run(module)? {
                bail!("{tensor} is for no linear layer or embedding of this {} model", self.source.kind);
            }
        }
        Ok(())
    }

    /// Whether a module is one that the family ignores, or one of an MTP head that is not used.
    fn is_never_run(&self, module: &str) -> Result<bool> {
        let mtp_layer = self.source.layers()?;
        let has_mtp_head = self.source.gguf_layer_has(mtp_layer, "nextn.") && !self.source.uses_mtp_head()?;
        let mut prefixes = self.source.ignored_prefixes.borrow().clone();
        if let Some(names) = &self.names {
            prefixes = prefixes.iter().flat_map(|prefix| names.candidates(prefix)).collect();
        }
        prefixes.extend(has_mtp_head.then(|| format!("blk.{mtp_layer}.")));
        Ok(prefixes.iter().any(|prefix| format!("{module}.weight").starts_with(prefix)))
    }
}

/// A GGUF name up to and with its last dot, and the rest.
fn split_scope(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('.').map_or(0, |dot| dot + 1))
}

/// Where the `nth` of a fusion's parts begins, if one of `part_rows` rows can be that part of `fused_rows`.
fn first_row_of_part(fused: &str, parts: &[&str], nth: usize, part_rows: usize, fused_rows: usize) -> Option<usize> {
    // Where the whole has the name of a part, only its size tells that it is fused.
    let fits = if parts.contains(&fused) { 2 * part_rows == fused_rows } else { part_rows < fused_rows };
    let start = if nth == 0 { Some(0) } else { fused_rows.checked_sub((parts.len() - nth) * part_rows) };
    start.filter(|_| fits)
}
