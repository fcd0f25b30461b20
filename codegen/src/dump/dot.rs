//! Dumps for Graphviz.

use std::collections::{BTreeMap, HashMap};

use super::Steps;

/// Quotes text as a string of the DOT language.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;").replace('\n', "\\n"))
}

impl Steps {
    /// A Graphviz graph, with a box for each step, a cluster for each layer, and an edge for each value that passes
    /// between steps.
    pub fn to_dot(&self) -> String {
        let mut layers = BTreeMap::<_, String>::new();
        let mut edges = String::new();
        let mut writers = HashMap::new();
        for (index, step) in self.steps.iter().enumerate() {
            let colour = match step.op.as_str() {
                // Stored dumps may call a matmul step `products`.
                "matmul" | "products" | "linear" => "#cfe3fb",
                "row_program" => "#d5f0dc",
                _ => "#fbe6c8",
            };
            let label = quoted(&format!("{}\n{}", step.name, step.op));
            let tooltip = quoted(&[&step.fused[..], &step.operands].concat().join("\n"));
            *layers.entry(step.layer).or_default() +=
                &format!("    s{index} [label={label}, tooltip={tooltip}, fillcolor=\"{colour}\"];\n");
            for (from, ty) in step.reads.iter().filter_map(|name| writers.get(name)) {
                edges += &format!("  s{from} -> s{index} [label=\" {ty}\"];\n");
            }
            writers.extend(step.writes.iter().map(|written| (&written.name, (index, written.ty))));
        }
        let cluster = |(layer, boxes): (Option<usize>, String)| match layer {
            Some(layer) => format!("  subgraph cluster_{layer} {{\n    label=\"layer {layer}\";\n{boxes}  }}\n"),
            None => boxes,
        };
        let style = "  node [shape=box, style=\"filled,rounded\", fontsize=11];\n  edge [fontsize=9];\n";
        format!("digraph model {{\n{style}{}{edges}}}\n", String::from_iter(layers.into_iter().map(cluster)))
    }
}
