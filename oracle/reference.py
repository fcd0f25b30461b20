"""The transformers side: a model's configuration, its float32 logits, and its safetensors folder."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import vocabulary
import weights
from packing import Array, Stored
from spec import CONV, ROUTED_SCALE, Experts, Latents, Spec, Tensor
from tensors import tensor_table

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def glm_config(s: Spec, latents: Latents, experts: Experts) -> dict[str, Any]:
    return {
        "model_type": "glm_moe_dsa",
        "num_key_value_heads": s.heads,
        "q_lora_rank": latents.query_rank,
        "kv_lora_rank": latents.width,
        "head_dim": latents.rope,
        "qk_rope_head_dim": latents.rope,
        "qk_nope_head_dim": s.head_dim - latents.rope,
        "v_head_dim": s.head_dim,
        "index_n_heads": latents.index_heads,
        "index_head_dim": latents.index_dim,
        "index_topk": latents.top_k,
        "indexer_types": ["full" if s.uses_indexer(index) else "shared" for index in range(s.layers)],
        "first_k_dense_replace": experts.dense_layers,
        "n_routed_experts": experts.routed,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": ROUTED_SCALE,
        "rope_parameters": {"rope_type": "default", "rope_theta": s.rope_base},
    }


def text_config(s: Spec) -> dict[str, Any]:
    """`config.json` as each family's publisher writes it, which for llama and qwen3 is the older form of RoPE keys."""
    config: dict[str, Any] = {
        "model_type": "qwen3_5_text" if s.architecture == "qwen35" else s.architecture,
        "vocab_size": s.vocab,
        "hidden_size": s.hidden,
        "intermediate_size": s.ffn,
        "hidden_act": "silu",
        "num_hidden_layers": s.layers,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.kv_heads,
        "head_dim": s.head_dim,
        "attention_bias": s.biases,
        "max_position_embeddings": s.context,
        "rms_norm_eps": s.eps,
        "tie_word_embeddings": s.tied,
        "bos_token_id": vocabulary.tokenizer(s).token_to_id(vocabulary.BOS),
        "eos_token_id": vocabulary.tokenizer(s).token_to_id(vocabulary.EOS),
    }
    if s.architecture == "llama":
        config["mlp_bias"] = s.biases
    if s.experts:
        config |= {"num_experts_per_tok": s.experts.used, "moe_intermediate_size": s.experts.width}
        if s.latents:
            return config | glm_config(s, s.latents, s.experts)
        config["model_type"] = "qwen3_5_moe_text"
        config |= {"num_experts": s.experts.routed, "shared_expert_intermediate_size": s.experts.width}
    if s.architecture != "qwen35":
        scaling = s.rope_scaling and {"rope_type": "llama3", **s.rope_scaling._asdict()}
        return config | {"rope_theta": s.rope_base, "rope_scaling": scaling}
    return config | {
        "layer_types": ["linear_attention" if s.is_recurrent(i) else "full_attention" for i in range(s.layers)],
        "full_attention_interval": s.interval,
        "linear_conv_kernel_dim": CONV,
        "linear_key_head_dim": s.state,
        "linear_value_head_dim": s.state,
        "linear_num_key_heads": s.key_heads,
        "linear_num_value_heads": s.value_heads,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": s.rope_base,
            "partial_rotary_factor": s.rope_dims / s.head_dim,
            "mrope_section": s.rope_sections,
            "mrope_interleaved": True,
        },
    }


def model(s: Spec, parameters: dict[str, Array]) -> torch.nn.Module:
    config = AutoConfig.for_model(**text_config(s))
    built = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    parameters = {"lm_head.weight": parameters["model.embed_tokens.weight"], **parameters}
    built.float().load_state_dict({name: torch.from_numpy(value) for name, value in parameters.items()})
    return built.eval()


def run(built: torch.nn.Module, tokens: list[int]) -> Array:
    """The model's logits, of which row t follows token t."""
    with torch.no_grad():
        result: Array = built(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    return result


def logits(s: Spec, parameters: dict[str, Array], tokens: list[int]) -> Array:
    return run(model(s, parameters), tokens)


class Draft:
    """An MTP head. transformers has none, so it runs as a model of one layer."""

    def __init__(self, s: Spec, stored: dict[Tensor, Stored]) -> None:
        by_name, block = {t.name: each for t, each in stored.items()}, f"blk.{s.layers}."
        latents, experts = (
            s.latents and s.latents._replace(top_k=s.context),
            s.experts and s.experts._replace(dense_layers=0),
        )
        layer = replace(s, layers=1, recurrent=(False,), mtp=False, latents=latents, experts=experts)
        renamed = {"output_norm.weight": f"{block}nextn.shared_head_norm.weight"}
        own = {t: by_name[renamed.get(t.name, t.name.replace("blk.0.", block))] for t in tensor_table(layer)}
        # A rotated model's MTP block is not rotated, but the embedding and the LM head that it shares are.
        shared = {t.parameter: weights.parameter(s, t, each) for t, each in own.items() if t.is_rotated(s)}
        shared = {name: value for name, value in shared.items() if ".layers." not in name}
        parameters = weights.parameters(replace(layer, rotation=None), own) | shared
        self.spec, self.model, self.inputs = s, model(layer, parameters), draft_inputs(s, by_name)

    def logits(self, trunk: torch.nn.Module, tokens: list[int]) -> Array:
        """The MTP head's logits, of which row t follows token t + 1."""
        s, ids = self.spec, torch.tensor([tokens])
        with torch.no_grad():
            parts = {
                "enorm": trunk.model.embed_tokens(ids)[:, 1:],
                "hnorm": trunk.model(ids, use_cache=False).last_hidden_state[:, :-1],
            }
            joined = torch.cat([torch.rms_norm(x, [s.hidden], self.inputs[key], s.eps) for key, x in parts.items()], -1)
            result: Array = (
                self.model(inputs_embeds=joined @ self.inputs["eh_proj"].T, use_cache=False).logits[0].numpy()
            )
        return result


def draft_inputs(s: Spec, stored: dict[str, Stored]) -> dict[str, torch.Tensor]:
    """The weights that join a token's embedding with the model's hidden state."""
    shapes = {"enorm": [-1], "hnorm": [-1], "eh_proj": [s.hidden, -1]}
    values = {name: torch.from_numpy(stored[f"blk.{s.layers}.nextn.{name}.weight"].values) for name in shapes}
    return {name: values[name].reshape(shape) for name, shape in shapes.items()}


def write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n")


def write_shards(folder: Path, count: int, tensors: dict[str, torch.Tensor]) -> None:
    if count == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    shard_of = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: t for name, t in tensors.items() if shard_of[name] == shard}, folder / shard, {"format": "pt"})
    size = sum(tensor.nbytes for tensor in tensors.values())
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": shard_of})


def write_folder(folder: Path, s: Spec, parameters: dict[str, Array]) -> dict[str, Array]:
    """Writes a safetensors model, and returns the parameters as it holds them: rounded to its type."""
    rounded = {name: torch.from_numpy(value).to(DTYPES[s.packing]) for name, value in parameters.items()}
    config, tensors = text_config(s), rounded
    if s.architecture == "qwen35":  # published inside a vision model, whose own tensors a text engine must pass over
        config = {
            "model_type": config["model_type"].removesuffix("_text"),
            "text_config": config,
            "tie_word_embeddings": s.tied,
        }
        tensors = {name.replace("model.", "model.language_model."): tensor for name, tensor in rounded.items()}
        tensors["model.visual.pos_embed.weight"] = torch.zeros(4, 8, dtype=DTYPES[s.packing])
    folder.mkdir(exist_ok=True)
    write_shards(folder, s.shards, tensors)
    write_json(folder / "config.json", config)
    vocabulary.tokenizer(s).save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": vocabulary.BOS, "eos_token": vocabulary.EOS}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": vocabulary.TEMPLATE})
    return {name: tensor.float().numpy() for name, tensor in rounded.items()}
