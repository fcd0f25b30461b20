//! Works backward from the outputs to the part of each value that each rank computes.

use std::collections::HashMap;

use tensorweld_graph::{DType, Graph, NodeId, Op};

use super::operands::Recipe;
use super::part::Part;

/// What one rank computes.
#[derive(Clone)]
pub(super) struct RankWork {
    /// For each node, the distinct parts of it that this rank's nodes read.
    pub demands: Vec<Vec<Part>>,
    /// For each node, how this rank computes its part, if it has one.
    pub recipes: Vec<Option<Recipe>>,
    /// The part that the rank keeps of each state declaration.
    states: HashMap<NodeId, Part>,
}

/// Each rank's work. `gathers` has each gathered value's part on each rank.
pub(super) fn find_work(graph: &Graph, gathers: &HashMap<NodeId, Vec<Part>>, ranks: usize) -> Vec<RankWork> {
    let nodes = graph.ids().len();
    let idle = RankWork { demands: vec![Vec::new(); nodes], recipes: vec![None; nodes], states: HashMap::new() };
    let mut work = vec![idle; ranks];
    // Every anchor that uses a state must agree on its part, and a later one may be met before that part is known.
    loop {
        for own in &mut work {
            own.demands.iter_mut().for_each(Vec::clear);
        }
        for &(_, output) in graph.outputs() {
            work[0].demand(output, Part::Whole);
        }
        let mut has_state_grown = false;
        for id in graph.ids().rev() {
            let is_read = work.iter().any(|own| !own.demands[id.index()].is_empty());
            let parts = gathers.get(&id).filter(|_| is_read);
            for (rank, own) in work.iter_mut().enumerate() {
                has_state_grown |= own.visit(graph, id, parts.map(|parts| &parts[rank]));
            }
        }
        if !has_state_grown {
            return work;
        }
    }
}

/// Whether no part of a value can be cut from a larger one, so that each part that is read is made on its own.
pub(super) fn is_made_for_each_reader(graph: &Graph, id: NodeId) -> bool {
    let reads_packed = |user: NodeId| {
        let Op::Anchor(anchor) = &graph[user].op else { return false };
        graph.inputs(user).iter().enumerate().any(|(operand, &input)| input == id && anchor.reads_packed(operand))
    };
    match graph[id].op {
        Op::Weight(_) => graph.users(id).any(reads_packed),
        _ => matches!(graph[id].ty.dtype, DType::Int8 { .. }),
    }
}

impl RankWork {
    fn demand(&mut self, id: NodeId, part: Part) {
        let demands = &mut self.demands[id.index()];
        if !demands.contains(&part) {
            demands.push(part);
        }
    }

    /// Settles how the rank computes a node, once all of its users are settled. `gathered` is its share, if the node is
    /// gathered. Returns whether the rank now keeps more of a state.
    fn visit(&mut self, graph: &Graph, id: NodeId, gathered: Option<&Part>) -> bool {
        let demands = self.demands[id.index()].clone();
        if is_made_for_each_reader(graph, id) {
            for floats in graph.inputs(id) {
                demands.iter().for_each(|part| self.demand(floats, part.clone()));
            }
            return false;
        }
        let declaration = graph.state_of(id);
        let kept = declaration.and_then(|declaration| self.states.get(&declaration)).cloned();
        let shape = graph[id].ty.shape;
        let read = || demands.into_iter().reduce(|a, b| a.union(&b, shape));
        // A rank that keeps a state runs whatever writes to it, even if it reads nothing that comes of that.
        let written = || kept.clone().filter(|_| graph.updates_state(id));
        let Some(wanted) = gathered.cloned().or_else(read).or_else(written) else { return false };

        let recipe = match &kept {
            Some(kept) if declaration == Some(id) => Recipe { result: kept.clone(), operands: Vec::new() },
            _ => Recipe::new(graph, id, &wanted, kept.as_ref()),
        };
        let mut has_state_grown = false;
        for (operand, part) in &recipe.operands {
            self.demand(*operand, part.clone());
            if let Some(declaration) = declaration.filter(|_| graph[*operand].ty.is_state()) {
                let grown = kept.as_ref().map_or(part.clone(), |kept| kept.union(part, graph[declaration].ty.shape));
                has_state_grown = kept.as_ref() != Some(&grown);
                self.states.insert(declaration, grown);
            }
        }
        self.recipes[id.index()] = Some(recipe);
        has_state_grown
    }
}
