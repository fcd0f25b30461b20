//! Row programs: fused runs of the primitives that see one token at a time, in SSA form.

use tensorweld_graph::{Graph, NodeId, Primitive, Type};

/// A row program or a matmul's epilogue. Values are numbered with the inputs first, then one per instruction.
///
/// A program names no node, so identical layers have equal programs and can share one compiled kernel.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Program {
    /// The types of the inputs.
    pub inputs: Vec<Type>,
    /// The instructions, in order.
    pub instructions: Vec<Instruction>,
    /// The numbers of the values that leave the program.
    pub results: Vec<usize>,
}

/// One primitive applied to earlier values.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Instruction {
    /// What the instruction computes.
    pub primitive: Primitive,
    /// The numbers of the values that it reads.
    pub arguments: Vec<usize>,
    /// The type of its result.
    pub ty: Type,
}

impl Program {
    /// Extracts `nodes`, which are primitives in ascending order. The program's inputs are `given`, then whatever else
    /// the nodes read; those others are returned beside it.
    pub fn extract(graph: &Graph, given: &[NodeId], nodes: &[NodeId], results: &[NodeId]) -> (Self, Vec<NodeId>) {
        let mut inputs = given.to_vec();
        for input in nodes.iter().flat_map(|&node| graph.inputs(node)) {
            if !nodes.contains(&input) && !inputs.contains(&input) {
                inputs.push(input);
            }
        }
        let number = |id: &NodeId| inputs.iter().chain(nodes).position(|value| value == id).expect("a listed node");
        let instruction = |&node: &NodeId| Instruction {
            primitive: graph[node].op.primitive().expect("only primitives fuse"),
            arguments: graph.inputs(node).iter().map(number).collect(),
            ty: graph[node].ty,
        };
        let program = Self {
            inputs: inputs.iter().map(|&input| graph[input].ty).collect(),
            instructions: nodes.iter().map(instruction).collect(),
            results: results.iter().map(number).collect(),
        };
        (program, inputs.split_off(given.len()))
    }

    /// The type of every value, in the order of their numbers.
    pub fn types(&self) -> impl Iterator<Item = Type> + '_ {
        self.inputs.iter().copied().chain(self.instructions.iter().map(|instruction| instruction.ty))
    }
}
