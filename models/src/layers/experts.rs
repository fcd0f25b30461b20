//! The parts of a mixture of experts (MoE): the router's logits, the routed experts and the shared expert.

use tensorweld_graph::{Scope, Value};
use tensorweld_ops::{Activation, Layers, Routing};

use super::mlp::named_mlp;
use crate::NameTable;

/// The usual safetensors names of a router and its experts. The routed experts may be stacked as transformers or MLX
/// stacks them, or stored one by one.
pub const EXPERT_NAMES: NameTable = &[
    ("ffn_gate_inp", "mlp.gate"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps.weight", "mlp.experts.down_proj"),
    ("ffn_gate_exps", "mlp.switch_mlp.gate_proj"),
    ("ffn_up_exps", "mlp.switch_mlp.up_proj"),
    ("ffn_down_exps", "mlp.switch_mlp.down_proj"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
];

/// `[num_experts]`: the router's logits, from the weight `ffn_gate_inp`. What is computed from them is named under
/// `router`.
pub fn router_logits<'g>(s: Scope<'g>, x: Value<'g>, num_experts: usize) -> Value<'g> {
    s.linear("ffn_gate_inp", x, num_experts).within(s.child("router"))
}

/// The weighted sum of the MLPs of the experts that `routing` chose.
///
/// The weights are `ffn_down_exps`, and either `ffn_gate_exps` and `ffn_up_exps` or the fused `ffn_gate_up_exps`.
pub fn routed_experts<'g>(
    s: Scope<'g>,
    routing: Routing<'g>,
    x: Value<'g>,
    intermediate_size: usize,
    activation: Activation,
) -> Value<'g> {
    let activated = if s.has("ffn_gate_up_exps.weight") {
        let [gate, up] = routing.linear(s, "ffn_gate_up_exps", x, 2 * intermediate_size).split([intermediate_size; 2]);
        activation.apply(|| gate, || up)
    } else {
        let project = |name| routing.linear(s, name, x, intermediate_size);
        activation.apply(|| project("ffn_gate_exps"), || project("ffn_up_exps"))
    };
    routing.combine(routing.linear(s, "ffn_down_exps", activated, x.shape().last()))
}

/// The MLP that every token passes through beside its routed experts, with the weights `ffn_gate_shexp`, `ffn_up_shexp`
/// and `ffn_down_shexp`.
pub fn shared_expert<'g>(s: Scope<'g>, x: Value<'g>, intermediate_size: usize, activation: Activation) -> Value<'g> {
    named_mlp(s, ["ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"], x, intermediate_size, activation)
}
