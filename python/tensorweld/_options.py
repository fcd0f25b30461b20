"""The keyword arguments of `load` and of a model's methods. `None` is the same as leaving one out."""

from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict

StrPath: TypeAlias = str | PathLike[str]


class LoadOptions(TypedDict, total=False):
    """How to load a model. Each is the command line's flag of the same name, and sizes are in bytes."""

    device: str | list[str] | None
    """`auto`, `cpu`, `cuda[:N]` or `wgpu[:N]`. A list splits the model."""
    split_mode: Literal["layer", "tensor"] | None
    split: list[float] | None
    """Each device's share of the model."""
    cpu_experts: int | None
    """How many layers keep their routed experts on the CPU."""
    expert_cache: int | None
    memory_limit: int | list[int] | None
    """The memory that a device may use, or each of them."""
    threads: int | None
    context: int | None
    """The most tokens in a prompt and its reply together."""
    batch: int | None
    """The most tokens in one forward pass."""
    parallel: int | None
    """The most replies that run at once."""
    queue: int | None
    """The most replies that wait besides."""
    kv_dtype: Literal["f16", "f32", "int8", "int4"] | None
    activations: Literal["auto", "f32", "fp8"] | None
    no_drafts: bool | None
    drafter: StrPath | None
    """The path or the hub id of a drafter for speculative decoding."""
    lora: StrPath | list[StrPath] | None
    """LoRA adapters that act on everything."""
    adapters: StrPath | list[StrPath] | None
    """LoRA adapters of which a request may choose one, by the name of its folder or of its file without the ending."""
    mmproj: StrPath | None
    no_mmproj: bool | None
    image_tokens: int | None
    spill_dir: StrPath | None
    """A folder that keeps the prefix cache from one process to the next."""
    chat_template: str | None
    """The Jinja source of a template that replaces the model's own."""


class GenerateOptions(TypedDict, total=False):
    """How to generate a reply. The defaults for sampling are the model's own."""

    max_tokens: int | None
    seed: int | None
    temperature: float | None
    """0 always takes the likeliest token."""
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_window: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: dict[int, float] | None
    stop: str | list[str] | None
    """The answer ends in front of the first of these."""
    stop_tokens: list[int] | None
    ignore_eos: bool | None
    thinking_budget: int | None
    """Closes the reasoning after this many tokens."""
    logprobs: int | None
    """Gives each token its log-probability, with this many alternatives."""
    no_drafts: bool | None
    no_cache: bool | None
    adapter: str | None
    """The name of one of the model's `adapters`."""
    cache_salt: str | None
    """Replies share cached prefixes only if their salts are equal."""

    json_schema: dict[str, Any] | None
    """Holds the answer to a JSON Schema. The model is not told, so the prompt should ask for JSON too."""
    regex: str | None
    choices: list[str] | None
    grammar: str | None

    tools: list[dict[str, Any]] | None
    """The functions that the model may call, in OpenAI's form. This and the rest need messages as the prompt."""
    tool_choice: str | None
    """`auto`, `none`, `required`, or the name of a tool."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
    template_variables: dict[str, Any] | None
    """Further variables for the chat template, such as `enable_thinking`."""
    continue_final_message: bool | None


class EmbedOptions(TypedDict, total=False):
    """How to embed texts."""

    dimensions: int | None
    """Keeps only this many leading values of each vector, before it is normalised."""
    normalize: bool | None
    """Whether each vector has unit length. The default is the publisher's choice."""
    truncate: bool | None
    """Cuts the end off an input that is too long, which is otherwise an error."""
    max_tokens: int | None
    """Cuts every input to this many tokens."""
    adapter: str | None
    """The name of one of the model's `adapters`."""
    prompt_name: str | None
    """One of the publisher's prompts, such as `query`, to put in front of each text."""


class RerankOptions(TypedDict, total=False):
    """How to score documents."""

    sigmoid: bool | None
    """Whether a score is from 0 to 1, and not a logit. The default is the publisher's choice."""
    truncate: bool | None
    """Cuts the end off a text that is too long, which is otherwise an error."""
    max_tokens: int | None
    """Cuts the query and each document to this many tokens together."""
    adapter: str | None
    """The name of one of the model's `adapters`."""
    instruction: str | None
    """What Qwen3-Reranker is to look for."""
