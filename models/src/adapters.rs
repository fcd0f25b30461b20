//! Adds LoRA adapters to a model's graph. No family knows of them, except to say how llama.cpp's converter
//! [reorders](crate::Reordering) its matrices.

mod lookup;
mod sites;
mod updates;

use std::collections::HashMap;

use tensorweld_formats::{LowRank, TensorInfo};
use tensorweld_graph::{Binary, Error, Graph, LinearLayers, NodeId, Op, Primitive, ensure};

use self::lookup::Lookup;
use self::sites::Site;
use self::updates::Updates;
use crate::{Family, Result, Source};

/// The highest rank of an update, which is far above any trained one. It bounds the memory that a small file can ask for.
const MAX_RANK: usize = 4096;

/// Returns the graph with an update added to each product that an adapter changes, and the tensors of those updates.
pub(crate) fn adapt(
    graph: &Graph,
    layers: &LinearLayers,
    family: &Family,
    source: &Source<'_>,
) -> Result<(Graph, Vec<TensorInfo>)> {
    let sites = sites::find(graph, layers);
    let updates = read_updates(&sites, family, source)?;

    // Updates come before the first layer with their input, so that every matmul's epilogue can read its own.
    let mut first_readers = HashMap::new();
    let mut starting_at = HashMap::<NodeId, Vec<(&Site, &Updates)>>::new();
    let live = graph.live();
    for site in sites.iter().filter(|site| live[site.result.index()]) {
        let start = *first_readers.entry((site.input, site.chosen)).or_insert(site.product);
        starting_at.entry(start).or_default().extend(updates.get(&site.name).map(|updates| (site, updates)));
    }

    let mut new_ids = HashMap::new();
    let mut additions = HashMap::new();
    let adapted = graph.rewrite(|adapted, id, inputs| {
        for (site, updates) in starting_at.remove(&id).unwrap_or_default() {
            let update =
                updates.add_nodes(adapted, new_ids[&site.input], site.chosen.map(|chosen| new_ids[&chosen]))?;
            additions.insert(site.result, (&site.name, update));
        }
        let mut node = adapted.add(&graph[id].name, graph[id].op.clone(), inputs)?;
        if let Some((name, update)) = additions.remove(&id) {
            node =
                adapted.add(&format!("{name}.lora.add"), Op::Row(Primitive::Binary(Binary::Add)), &[node, update])?;
        }
        new_ids.insert(id, node);
        Ok(node)
    })?;
    let mut tensors = Vec::from_iter(updates.into_values().flat_map(Updates::into_tensors));
    tensors.sort_by(|a, b| a.name.cmp(&b.name));
    Ok((adapted, tensors))
}

/// The updates of each site that some adapter changes, by its name. It refuses an adapter with a tensor that fits no site.
fn read_updates(sites: &[Site], family: &Family, source: &Source<'_>) -> Result<HashMap<String, Updates>> {
    let reorderings = family.reorderings.map(|find| find(source)).transpose()?.unwrap_or_default();
    let lookup = |adapter| Lookup::new(adapter, family, source, &reorderings);
    let mut constant = source.extras.lora.iter().map(lookup).collect::<Result<Vec<_>>>()?;
    let mut optional = source.extras.adapters.iter().map(lookup).collect::<Result<Vec<_>>>()?;

    let mut updates = HashMap::new();
    for site in sites {
        // A drafter reads the model's embedding and head again.
        if updates.contains_key(&site.name) {
            continue;
        }
        let mut for_all = LowRank::zero(site.shape);
        for lookup in &mut constant {
            for_all.add(lookup.update(site)?);
        }
        let mut choices = vec![for_all.clone()];
        for lookup in &mut optional {
            let mut choice = for_all.clone();
            choice.add(lookup.update(site)?);
            choices.push(choice);
        }
        let rank = choices.iter().map(LowRank::rank).max().unwrap_or(0);
        ensure!(rank <= MAX_RANK, "an adapter has a rank of {rank} for {}; the limit is {MAX_RANK}", site.name);
        if rank > 0 {
            updates.insert(site.name.clone(), Updates::pack(site, choices));
        }
    }
    for lookup in constant.iter().chain(&optional) {
        lookup.check_all_used().map_err(|why| Error(format!("{}: {why}", lookup.adapter.path().display())))?;
    }
    Ok(updates)
}
