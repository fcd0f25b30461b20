//! Entry points, layers, named outputs and transforms, as the builder makes them and as dumps store them.

use serde_json::{Value as Json, json};
use tensorweld_formats::Format;
use tensorweld_graph::{AnchorDecoders, Builder, DRAFT_ENTRY, EntryId, Graph, Input, Node, Result, Shape};
use tensorweld_graph::{Transform, Weight, Weights};

/// A file in which every tensor is `[3, 1]`, and three of them have a transform.
struct AnyWeights;

impl Weights for AnyWeights {
    fn find(&self, name: &str) -> Result<Weight> {
        let shape = Shape::new(&[3, 1])?;
        Ok(Weight { tensor: name.to_owned(), first_row: 0, shape, format: Format::F32, rotation: None, shard: None })
    }

    fn transform(&self, name: &str) -> Option<Transform> {
        match name {
            "norm.weight" => Some(Transform::AddOne),
            "decay" => Some(Transform::NegExp),
            "conv.weight" => Some(Transform::Squeeze),
            _ => None,
        }
    }
}

fn node<'a>(graph: &'a Graph, name: &str) -> &'a Node {
    graph.ids().map(|id| &graph[id]).find(|node| node.name == name).unwrap_or_else(|| panic!("no node is {name}"))
}

/// Two residual layers in the main entry point, and one op in each of two more entry points.
fn three_entry_points() -> Graph {
    let builder = Builder::new(&AnyWeights);
    let root = builder.root();
    let mut x = root.input(Input::Coordinates) * root.tensor("gain.7").flatten();
    for s in ["blk.0", "blk.1"].map(|name| root.child(name)) {
        x = x + x.within(s).exp();
        x = s.tap(x + x.within(s).sin());
    }
    for name in [DRAFT_ENTRY, "embed"] {
        let s = root.entry(name);
        s.output(name, s.input(Input::Coordinates).cos());
    }
    builder.finish(&[("logits", x)]).unwrap()
}

fn load(json: &Json) -> Graph {
    Graph::from_json(&json.to_string(), &AnchorDecoders::default()).unwrap()
}

#[test]
fn an_output_is_found_by_name_and_belongs_to_the_entry_point_of_its_inputs() {
    let built = three_entry_points();
    let rewritten = built.rewrite(|new, id, inputs| new.add(&built[id].name, built[id].op.clone(), inputs)).unwrap();
    for graph in [&built, &rewritten, &load(&json!(built))] {
        assert_eq!(Vec::from_iter(graph.entries().map(|(_, name)| name)), ["main", "draft", "embed"]);
        let entry_of = |output| graph.entry_name(graph[graph.output(output).unwrap()].entry);
        assert_eq!(["logits", "draft", "embed"].map(entry_of), ["main", "draft", "embed"]);
        assert_eq!(graph.output("hidden").unwrap_err().to_string(), "the graph has no output named hidden");
        assert_eq!(graph.entry("rerank"), None);
    }
}

#[test]
fn entry_points_share_weights_and_state_but_not_rows() {
    let builder = Builder::new(&AnyWeights);
    let main = builder.root().child("blk.0");
    let draft = main.drafting();
    assert!(draft.root().is_drafting() && !main.is_drafting());
    main.recurrent(&[3]);
    draft.recurrent(&[3]);
    let product = draft.input(Input::Coordinates) * main.tensor("gain");
    let graph = builder.finish(&[("product", product)]).unwrap();
    assert_eq!(graph.states().count(), 1);
    assert_eq!(node(&graph, "blk.0.gain").entry, EntryId::MAIN);

    let builder = Builder::new(&AnyWeights);
    let _ = builder.root().input(Input::Coordinates) + builder.root().drafting().input(Input::Coordinates);
    assert!(builder.check().unwrap_err().to_string().ends_with("values of the entry points main and draft do not mix"));
}

#[test]
fn a_residual_sum_belongs_to_the_layer_that_adds_to_it() {
    let built = three_entry_points();
    for graph in [&built, &load(&json!(built))] {
        let layers =
            ["gain.7", "mul", "blk.0.add", "blk.0.out", "blk.1.add", "blk.1.out"].map(|n| node(graph, n).layer);
        assert_eq!(layers, [None, None, Some(0), Some(0), Some(1), Some(1)]);
    }
}

#[test]
fn a_tapped_node_that_is_known_by_another_name_keeps_it() {
    let builder = Builder::new(&AnyWeights);
    let root = builder.root();
    let first = root.child("blk.0").tap(root.input(Input::Coordinates));
    let second = root.child("blk.1").tap(first);
    let graph = builder.finish(&[("logits", second)]).unwrap();
    assert_eq!(Vec::from_iter(graph.ids().map(|id| &graph[id].name)), ["coordinates", "blk.0.out", "blk.1.out"]);
}

#[test]
fn a_dump_without_entry_and_layer_fields_loads() {
    let ty = |width: usize, dtype: &str| json!({"rows": "tokens", "shape": [width], "dtype": dtype});
    let input =
        |name, ty| json!({"name": name, "op": "input", "kind": "input", "attributes": name, "inputs": [], "type": ty});
    let exp = json!({
        "name": "blk.4.exp", "op": "exp", "kind": "primitive", "attributes": {"unary": "exp"}, "inputs": [2],
        "type": ty(3, "f32"),
    });
    let nodes = [
        input("tokens", ty(1, "u32")),
        input("draft_tokens", ty(1, "u32")),
        input("draft_coordinates", ty(3, "f32")),
        exp,
    ];
    let graph = load(&json!({"version": 1, "nodes": nodes, "outputs": []}));
    assert_eq!(
        Vec::from_iter(graph.ids().map(|id| graph.entry_name(graph[id].entry))),
        ["main", "draft", "draft", "draft"]
    );
    assert_eq!(Vec::from_iter(graph.ids().map(|id| graph[id].layer)), [None, None, None, Some(4)]);
}

#[test]
fn a_declared_transform_is_applied_where_its_tensor_is_read() {
    let builder = Builder::new(&AnyWeights);
    let root = builder.root();
    let outputs = [
        ("norm.weight.add", root.weight("norm")),
        ("decay.neg", root.tensor("decay")),
        ("conv.weight.reshape", root.weight("conv").expect_shape(&[3])),
        ("plain.weight", root.weight("plain")),
    ];
    let graph = builder.finish(&outputs).unwrap();
    for (name, id) in graph.outputs() {
        assert_eq!(&graph[*id].name, name);
    }
    assert_eq!(graph[graph.inputs(graph.output("decay.neg").unwrap())[0]].name, "decay.exp");
}
