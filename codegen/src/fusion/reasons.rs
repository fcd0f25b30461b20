//! Explains, for dumps, why fusion ended a step where it did.

use tensorweld_graph::{Graph, NodeId, Op};

use super::matmuls::epilogue_can_read;
use super::{Step, Work};

impl Step {
    /// Says why each of the step's results goes to memory, and is not fused with what reads it.
    pub fn reasons(&self, graph: &Graph) -> Vec<String> {
        match self.work {
            Work::Anchor(id) => {
                let op = graph[id].op.name();
                vec![format!("{op} is an anchor: it has its own access pattern or state, so it runs alone")]
            }
            Work::LoraUpdates => vec!["LoRA updates have their own access pattern, and the matmuls add them".into()],
            Work::Receive | Work::Send => vec!["a transfer between devices is a step of its own".into()],
            Work::Matmuls(_) if self.is_offloaded() => {
                vec!["offloaded experts have no epilogue, since the CPU may multiply by them".into()]
            }
            Work::Rows(_) | Work::Matmuls(_) => {
                self.writes.iter().map(|&id| format!("{} {}", graph[id].name, self.reason(graph, id))).collect()
            }
        }
    }

    /// The rest of a sentence that begins with the name of the result `id`.
    fn reason(&self, graph: &Graph, id: NodeId) -> String {
        let name = |id: NodeId| &graph[id].name;
        let mut users: Vec<NodeId> = graph.users(id).filter(|user| !self.nodes.contains(user)).collect();
        users.sort_unstable();
        let Some(&first) = users.first().filter(|_| !graph.is_output(id)) else {
            return "is an output of the graph".into();
        };
        if let Some(&anchor) = users.iter().find(|&&user| matches!(graph[user].op, Op::Anchor(_))) {
            return format!("is read by the anchor {}, which needs whole rows in memory", name(anchor));
        }
        if let Work::Rows(_) = self.work {
            return format!("is read again by {}, which runs later, beside the anchor that needs it", name(first));
        }
        let mixes_elements = |user: NodeId| graph[user].op.primitive().is_some_and(|op| !op.is_elementwise());
        if let Some(&user) = users.iter().find(|&&user| mixes_elements(user)) {
            return format!(
                "is read by {}, which is not elementwise; an epilogue sees one element at a time",
                name(user)
            );
        }

        let first_node = self.nodes.iter().min();
        let is_ready = |input: NodeId| self.nodes.contains(&input) || first_node.is_some_and(|&start| input < start);
        let unreadable_operand = |user: NodeId| {
            graph.inputs(user).into_iter().find(|&input| !epilogue_can_read(graph, user, input, is_ready(input)))
        };
        match users.iter().find_map(|&user| Some((user, unreadable_operand(user)?))) {
            Some((user, input)) if graph[input].ty.shape != graph[user].ty.shape => {
                format!("meets {} in {}, and an epilogue cannot broadcast that", name(input), name(user))
            }
            Some((user, input)) => {
                format!("meets {} in {}, and that is not ready when the matmul runs", name(input), name(user))
            }
            None => "is needed by several later values, and an epilogue has one result".into(),
        }
    }
}
