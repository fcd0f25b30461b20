//! Says why a step ends where it does.

use tensorweld_graph::{Graph, NodeId, Op};

use super::matmuls::is_at_hand;
use super::{Step, Work};

impl Step {
    /// Why each of its results goes to memory, and is not fused with what reads it.
    pub fn reasons(&self, graph: &Graph) -> Vec<String> {
        match self.work {
            Work::Anchor(id) => {
                vec![format!(
                    "{} is an anchor: it has its own access pattern or state, so it runs alone",
                    graph[id].op.name()
                )]
            }
            Work::Receive | Work::Send => vec!["a transfer between devices is a step of its own".into()],
            Work::Rows(_) | Work::Matmuls(_) => {
                self.writes.iter().map(|&id| format!("{} {}", graph[id].name, self.reason(graph, id))).collect()
            }
        }
    }

    fn reason(&self, graph: &Graph, id: NodeId) -> String {
        let mut users: Vec<NodeId> = graph.users(id).filter(|user| !self.nodes.contains(user)).collect();
        users.sort_unstable();
        let name = |id: NodeId| &graph[id].name;
        let Some(&first) = users.first().filter(|_| !graph.is_output(id)) else {
            return "is an output of the graph".into();
        };
        if let Some(&anchor) = users.iter().find(|&&user| matches!(graph[user].op, Op::Anchor(_))) {
            return format!("is read by the anchor {}, which needs whole rows in memory", name(anchor));
        } else if let Work::Rows(_) = self.work {
            return format!("is read again by {}, which runs later, beside the anchor that needs it", name(first));
        } else if let Some(&mixing) =
            users.iter().find(|&&user| graph[user].op.primitive().is_some_and(|it| !it.is_elementwise()))
        {
            return format!(
                "is read by {}, which is not elementwise; an epilogue sees one element at a time",
                name(mixing)
            );
        }
        let is_ready =
            |input: NodeId| self.nodes.contains(&input) || self.nodes.iter().min().is_some_and(|&start| input < start);
        let lacks = |user: NodeId| {
            graph.inputs(user).into_iter().find(|&input| !is_at_hand(graph, user, input, is_ready(input)))
        };
        match users.iter().find_map(|&user| Some((user, lacks(user)?))) {
            Some((user, input)) if graph[input].ty.shape != graph[user].ty.shape => {
                format!("meets {} in {}, and an epilogue cannot broadcast that", name(input), name(user))
            }
            Some((user, input)) => {
                format!("meets {} in {}, and that is not ready when the product runs", name(input), name(user))
            }
            None => "is needed by several later values, and an epilogue has one result".into(),
        }
    }
}
