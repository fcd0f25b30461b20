//! Finds the products in a graph that an adapter could change.

use tensorweld_graph::{Graph, Input, LinearEnds, LinearLayers, NodeId, Op};
use tensorweld_ops::{Embed, Linear};

/// A linear layer, or the embedding of the tokens, which is the product of a matrix with their one-hot vectors.
pub(super) struct Site {
    /// The GGUF name of its matrix without `.weight`, such as `blk.0.attn_q`. A tied head is `output`.
    pub name: String,
    /// The numbers of its matrices, outputs and inputs.
    pub shape: [usize; 3],
    pub kind: SiteKind,
    /// The GGUF name of the larger matrix that it is cut from, with its first row there.
    pub fused_in: Option<(String, usize)>,
    pub input: NodeId,
    /// The chosen experts.
    pub chosen: Option<NodeId>,
    /// The node that multiplies. It is `result` unless the weight's format adds scales or rotations.
    pub product: NodeId,
    pub result: NodeId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SiteKind {
    Matrix,
    /// A matrix for each head or expert.
    Stack,
    Embedding,
}

/// Every site, in the order of their products.
pub(super) fn find(graph: &Graph, layers: &LinearLayers) -> Vec<Site> {
    let mut sites = Vec::new();
    let mut declared = layers.ends.clone();
    for id in graph.ids() {
        let inputs = graph.inputs(id);
        let is_linear = graph[id].op.anchor::<Linear>().is_some();
        let embeds_tokens =
            graph[id].op.anchor::<Embed>().is_some() && matches!(graph[inputs[0]].op, Op::Input(Input::Tokens, _));
        if !is_linear && !embeds_tokens {
            continue;
        }
        let weight = inputs[1];
        let ends = declared.remove(&weight).unwrap_or(LinearEnds { input: inputs[0], result: id });
        let mut site = Site::new(graph, id, ends, id);
        let stored = graph[weight].ty.shape;
        if embeds_tokens {
            site.kind = SiteKind::Embedding;
            site.shape[2] = stored.axes()[0];
        } else if stored.rank() == 3 {
            site.kind = SiteKind::Stack;
            site.shape[0] = stored.axes()[0];
        }
        site.chosen = inputs.get(2).copied();
        let first_row = graph[weight].op.weight().map_or(0, |weight| weight.first_row);
        site.fused_in = layers.fused_names.get(&weight).map(|name| (name.clone(), first_row));
        sites.push(site);
    }
    // The layers that remain have no matmul. A gate with one output is such a layer.
    sites.extend(declared.into_iter().map(|(weight, ends)| Site::new(graph, weight, ends, ends.result)));
    sites.sort_by_key(|site| site.product);
    sites
}

impl Site {
    /// The site of one matrix, which has the name of the scope of the node `named`.
    fn new(graph: &Graph, named: NodeId, LinearEnds { input, result }: LinearEnds, product: NodeId) -> Self {
        let (scope, _) = graph[named].name.rsplit_once('.').unwrap_or_default();
        Self {
            name: scope.to_owned(),
            shape: [1, graph[result].ty.shape.last(), graph[input].ty.shape.last()],
            kind: SiteKind::Matrix,
            fused_in: None,
            input,
            chosen: None,
            product,
            result,
        }
    }
}
