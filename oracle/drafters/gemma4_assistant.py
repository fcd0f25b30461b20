"""Gemma 4's assistants, as transformers saves them and drafts with them."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from published import llama_cpp_tools
from published import model as models

from .common import DRAFT_LENGTH, DRAFTERS, POSITIONS, published_model, read_config, write_expected

GLOBAL_HEAD_DIM = 32


def new_assistant(model_type: str, model_config: dict[str, Any], is_clustered: bool) -> Any:  # noqa: ANN401
    """It is narrower than its model and has other query heads, so that the two cannot be confused."""
    text_config = model_config | {
        "hidden_size": 24,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "num_attention_heads": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
        "final_logit_softcapping": None,
    }
    clusters = {"use_ordered_embeddings": is_clustered, "num_centroids": 10, "centroid_intermediate_top_k": 3}
    width = model_config["hidden_size"]
    config = AutoConfig.for_model(model_type, text_config=text_config, backbone_hidden_size=width, **clusters)
    assistant = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    models.randomise(assistant)
    if is_clustered:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(model_config["vocab_size"]))
    return assistant


def drafts(model: Any, assistant: Any, tokens: list[int]) -> dict[int, Tensor]:  # noqa: ANN401
    """The model decodes a token at a time, so that its cache hands over exactly one window of keys."""
    assistant.generation_config.num_assistant_tokens = DRAFT_LENGTH
    limits = copy.deepcopy(model.generation_config)
    limits.max_length = 2 * len(tokens)
    generator = SinglePositionMultiTokenCandidateGenerator(assistant, model.get_input_embeddings(), limits)
    ids, cache, found = torch.tensor([tokens]), None, {}
    for position in range(1, max(POSITIONS) + 1):
        outputs = model(ids[:, position - 1 : position], past_key_values=cache, **generator.model_kwargs_overrides)
        cache = outputs.past_key_values
        if position in POSITIONS:
            found[position] = generator.get_candidates(ids[:, : position + 1], {}, outputs, False, 0)[1][0]
    return found


def make(name: str, model_type: str, llama_cpp: Path | None) -> None:
    """Writes the assistant of the model `name`. One that is converted has clusters, which the converter drops."""
    model, tokens = published_model(name)
    folder = DRAFTERS / f"{name}-assistant"
    assistant = new_assistant(model_type, read_config(DRAFTERS.parent / "published" / name), llama_cpp is not None)
    models.save(assistant, folder)
    clustered = drafts(model, assistant, tokens)
    assistant.config.use_ordered_embeddings = False
    whole = drafts(model, assistant, tokens)
    for position, logits in clustered.items():
        is_in_clusters = logits[0] > logits[0].min()
        assert torch.allclose(logits[0, is_in_clusters], whole[position][0, is_in_clusters], atol=1e-4)
    write_expected(folder, whole)
    if llama_cpp:
        models.edit_config(folder, {"global_head_dim": GLOBAL_HEAD_DIM, "per_layer_config": None})
        llama_cpp_tools.convert(llama_cpp, folder, folder.with_suffix(".gguf"), "MOSTLY_BF16")
