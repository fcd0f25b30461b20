"""A synthetic byte-level BPE vocabulary of any size, with the split pattern of Llama, GLM or Qwen."""

import itertools

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from spec import Spec

BOS, EOS = "<|endoftext|>", "<|im_end|>"
CONTROL, USER_DEFINED = [BOS, "<|im_start|>", EOS], ["<think>", "</think>"]
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
#: The image tokens: the one before an image, its placeholder, and the one after it.
IMAGE_MARKERS = {
    "qwen35": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    "glm-dsa": ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"],
}
LIKE_LLAMA_3 = ("llama", "glm-dsa")
#: Each architecture's `tokenizer.ggml.pre`. The other architectures get Qwen 2's.
PRE_TOKENIZERS = {"llama": "llama-bpe", "qwen35": "qwen35", "glm-dsa": "glm4"}


def split_pattern(s: Spec) -> str:
    letter = r"\p{L}\p{M}" if s.architecture == "qwen35" else r"\p{L}"
    number = r"\p{N}{1,3}" if s.architecture in LIKE_LLAMA_3 else r"\p{N}"
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|{number}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def ordinary_tokens(s: Spec) -> tuple[list[str], list[tuple[str, str]]]:
    """The 256 byte symbols, then merges of common letters, shortest first. Special tokens and padding follow them."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    symbols = [chr(code) for code in [*visible, *range(256, 512 - len(visible))]]
    letters = "tiearsnohdlu"
    stems = (
        first + "".join(rest)
        for length in itertools.count()
        for first in "Ġ" + letters
        for rest in itertools.product(letters, repeat=length)
    )
    count = s.vocab - s.padding - len(symbols + CONTROL + USER_DEFINED)
    merges = list(itertools.islice(((stem, letter) for stem in stems for letter in letters), count))
    return symbols + [stem + letter for stem, letter in merges], merges


def last_tokens(s: Spec) -> tuple[list[str], list[str]]:
    """The tokens that pad the vocabulary: unused ones, and then any image tokens."""
    markers = IMAGE_MARKERS[s.architecture] if s.sees_images else []
    return [f"[PAD{index}]" for index in range(s.vocab - s.padding, s.vocab - len(markers))], markers


def tokenizer(s: Spec) -> Tokenizer:
    tokens, merges = ordinary_tokens(s)
    ids = {token: index for index, token in enumerate(tokens)}
    result = Tokenizer(models.BPE(ids, merges, ignore_merges=s.architecture in LIKE_LLAMA_3))
    split = pre_tokenizers.Split(Regex(split_pattern(s)), "isolated")
    result.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    result.decoder = decoders.ByteLevel()
    result.add_special_tokens(CONTROL)
    result.add_tokens([AddedToken(token, normalized=False) for token in USER_DEFINED])
    if s.sees_images:
        result.add_special_tokens([token for group in last_tokens(s) for token in group])
    return result
