//! Reads named values out of a running model.

use std::collections::{HashMap, HashSet};

use tensorweld_graph::{DType, EntryId, Graph, Matrix, NodeId, Op, Rows};

use crate::{Error, Model, Result};

/// One value of a model's graph.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Captured {
    /// The value's axes, `[tokens, ..]`. A weight or a constant has only its own axes.
    pub shape: Vec<usize>,
    /// The elements, last axis fastest. Int8 values are the floats that their codes stand for.
    pub values: Vec<f32>,
    /// Whether the elements are indices, each held in a float's bits.
    pub is_indices: bool,
}

impl Model {
    /// The names that [`capture`](Self::capture) takes for these patterns, each once. In a pattern, `*` stands for any
    /// characters and `?` for one, and its matches come in the order in which the model computes them.
    ///
    /// A wildcard takes weights and constants only if it matches nothing that is computed for the tokens.
    pub fn value_names(&self, patterns: &[impl AsRef<str>]) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for pattern in patterns {
            names.extend(expand(self.layout.graph(), pattern.as_ref())?);
        }
        let mut seen = HashSet::new();
        names.retain(|name| seen.insert(name.clone()));
        Ok(names)
    }

    /// The values with these names, as a dump shows them, over a token sequence. Replies wait while the devices run.
    ///
    /// A value that a fused step keeps in registers is computed by the reference, from that step's real operands.
    pub fn capture(&self, tokens: &[u32], names: &[impl AsRef<str>]) -> Result<Vec<Captured>> {
        if tokens.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        let graph = self.layout.graph();
        let readable = self.readable_values();
        let ids = names.iter().map(|name| find(graph, name.as_ref())).collect::<Result<Vec<_>>>()?;
        let mut needed = HashSet::new();
        let mut pending = ids.clone();
        while let Some(id) = pending.pop() {
            if needed.insert(id) && !readable.contains(&id) {
                pending.extend(graph.inputs(id));
            }
        }
        let mut recording = self.record(tokens, &needed & &readable)?;
        let (mut reference, batch) = self.load_reference(tokens)?;
        let mut found = HashMap::new();
        reference.run_with(&batch, |id, compute| {
            let rows = recording.values.remove(&id).or_else(|| needed.contains(&id).then(compute)).unwrap_or_default();
            if ids.contains(&id) {
                found.insert(id, rows.clone());
            }
            rows
        });

        let captured = |id: NodeId| {
            let ty = graph[id].ty;
            let mut shape = graph[id].ty.shape.axes().to_vec();
            let values = match (&graph[id].op, found.get(&id)) {
                (_, Some(rows)) => rows.clone(),
                (Op::Input(input, _), _) => batch.input(*input).to_vec(),
                (Op::Weight(weight), _) => {
                    let bytes = weight.bytes(self.file.checkpoint()).map_err(Error::from_backend)?;
                    let mut values = vec![0.0; ty.width()];
                    Matrix { weight, bytes: &bytes }.decode_rows(0, &mut values);
                    values
                }
                _ => reference.constant(id).to_vec(),
            };
            if ty.rows != Rows::Shared {
                shape.insert(0, tokens.len());
            }
            Ok(Captured { shape, values, is_indices: ty.dtype == DType::U32 })
        };
        ids.into_iter().map(captured).collect()
    }
}

/// The names of the outputs and nodes that match a pattern. There is at least one.
fn expand(graph: &Graph, pattern: &str) -> Result<Vec<String>> {
    if !pattern.contains(['*', '?']) {
        return find(graph, pattern).map(|_| vec![pattern.to_owned()]);
    }
    let nodes = graph.ids().map(|id| (&graph[id].name, id));
    let outputs = graph.outputs().iter().map(|(name, id)| (name, *id));
    let (shared, computed): (Vec<_>, Vec<_>) = (nodes.chain(outputs))
        .filter(|&(name, id)| !graph[id].ty.is_state() && graph[id].entry == EntryId::MAIN && matches(pattern, name))
        .partition(|&(_, id)| graph[id].ty.rows == Rows::Shared);
    let found = if computed.is_empty() { shared } else { computed };
    if found.is_empty() {
        return Err(Error::InvalidOption(format!("{pattern} matches no value of the graph at stage `shared`")));
    }
    Ok(found.into_iter().map(|(name, _)| name.clone()).collect())
}

/// Whether the whole of a name matches a pattern with `*` and `?`.
fn matches(pattern: &str, name: &str) -> bool {
    let name = Vec::from_iter(name.chars());
    // For each length, whether the pattern so far matches that much of the name.
    let mut reached = Vec::from_iter((0..=name.len()).map(|length| length == 0));
    for symbol in pattern.chars() {
        if symbol == '*' {
            let shortest = reached.iter().position(|&is_reached| is_reached).unwrap_or(reached.len());
            reached[shortest..].fill(true);
        } else {
            for (at, &character) in name.iter().enumerate().rev() {
                reached[at + 1] = reached[at] && (symbol == '?' || symbol == character);
            }
            reached[0] = false;
        }
    }
    reached[name.len()]
}

/// The output or node of this name, or an error that offers the nearest names.
fn find(graph: &Graph, name: &str) -> Result<NodeId> {
    let why = match graph.output(name).ok().or_else(|| graph.ids().find(|&id| graph[id].name == name)) {
        Some(id) if graph[id].ty.is_state() => "is state; capture what is appended to it or read from it".into(),
        Some(id) if graph[id].entry != EntryId::MAIN => "is computed only when drafting".into(),
        Some(id) => return Ok(id),
        None => {
            let common = |id: &NodeId| graph[*id].name.chars().zip(name.chars()).take_while(|(a, b)| a == b).count();
            let longest = graph.ids().map(|id| common(&id)).max();
            let near = graph.ids().filter(|id| Some(common(id)) == longest).take(6).map(|id| graph[id].name.as_str());
            format!("is no value of the graph at stage `shared`; the nearest are {}", Vec::from_iter(near).join(", "))
        }
    };
    Err(Error::InvalidOption(format!("{name} {why}")))
}
