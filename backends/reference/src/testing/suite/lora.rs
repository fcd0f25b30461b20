//! Cases of LoRA updates. [`run_sequences`](crate::testing::run_sequences) gives a case's own sequence adapter 1, and
//! its batch mate adapter 3.

use tensorweld_formats::Format;
use tensorweld_graph::{Scope, Value};
use tensorweld_ops::{Lora, top_k};

use crate::testing::{Check, Tensors, rows};

/// The length of the cases' sequences.
const TOKENS: usize = 53;

/// One update of a case.
struct Update {
    name: &'static str,
    op: Lora,
    outputs: usize,
    format: Format,
}

impl Update {
    fn new(name: &'static str, groups: [usize; 4], stack: Option<usize>, outputs: usize, format: Format) -> Self {
        Self { name, op: Lora { groups: groups.into(), stack }, outputs, format }
    }

    fn add_tensors(&self, tensors: Tensors, inputs: usize) -> Tensors {
        let Self { name, ref op, outputs, format } = *self;
        let groups = op.groups.iter().sum::<usize>() * op.matrices();
        tensors
            .random(&format!("{name}.a"), &[groups, inputs, Lora::GROUP], format)
            .random(&format!("{name}.b"), &[groups, outputs, Lora::GROUP], format)
            .random(&format!("{name}.scales"), &[groups, Lora::GROUP], Format::F32)
    }

    fn apply<'g>(&self, s: Scope<'g>, x: Value<'g>, chosen: Option<Value<'g>>) -> Value<'g> {
        let s = s.child(self.name);
        let operands = [x, s.weight("a"), s.weight("b"), s.weight("scales")];
        s.anchor(self.op.clone(), &[&operands[..], chosen.as_slice()].concat()).flatten()
    }
}

/// Updates that share an input, and updates of a matrix for each head and of routed experts. Their ranks differ from
/// adapter to adapter, and some adapters have none.
pub fn lora_updates() -> Vec<Check> {
    let shared = [
        Update::new("q", [0, 4, 2, 1], None, 300, Format::F16),
        Update::new("k", [1, 0, 0, 3], None, 70, Format::BF16),
        Update::new("v", [2, 1, 5, 0], None, 5, Format::F32),
    ];
    let dense = [37, 4200].map(|inputs| {
        let tensors = shared.iter().fold(Tensors::new(1).rows("x", inputs), |all, own| own.add_tensors(all, inputs));
        let case = tensors.build(|s| {
            let x = rows(s, "x");
            let [q, k, v] = shared.each_ref().map(|update| update.apply(s, x, None));
            q.concat(k).concat(v)
        });
        Check::new(format!("LoRA on {inputs} inputs"), case, TOKENS, 1e-5)
    });

    let heads = Update::new("heads", [0, 2, 1, 3], Some(3), 70, Format::F16);
    let up = Update::new("up", [1, 2, 0, 1], Some(7), 50, Format::BF16);
    let down = Update::new("down", [0, 1, 1, 2], Some(7), 20, Format::F32);
    let tensors = Tensors::new(2).rows("x", 50).rows("scores", 7);
    let stacks = [&heads, &up, &down].iter().fold(tensors, |all, own| own.add_tensors(all, 50)).build(|s| {
        let chosen = Some(top_k(rows(s, "scores"), 3));
        let x = up.apply(s, rows(s, "x"), chosen).reshape(&[3, 50]);
        heads.apply(s, x, None).concat(down.apply(s, x, chosen))
    });
    dense.into_iter().chain([Check::new("LoRA on heads and experts".to_owned(), stacks, TOKENS, 1e-5)]).collect()
}
