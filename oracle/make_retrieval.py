#!/usr/bin/env python3
"""Makes tests/fixtures/retrieval: tiny embedding models and rerankers, as folders and as llama.cpp converts them.

The expected vectors and logits are those of transformers, in float32, from texts that its tokenizers have cut to the
model's limit.
"""

import argparse
import base64
import io
import json
import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from torch import Tensor
from transformers import PreTrainedModel

import vocabulary
from published import llama_cpp_tools
from published.model import save_tensors
from spec import Spec

FIXTURES = Path(__file__).parents[1] / "tests/fixtures/retrieval"
QUERY = "is the sea red?"
#: The third has more than a page of tokens, and the last is too long for the encoders.
TEXTS = [
    "The sea is not red.",
    "  Caf\u00e9  \ufb01ne, seaside \u4e2d",
    "a b c d e f g h i j k l m n o p q r s t u v w x y z, " * 2 + "or x y z a b c d e f g h",
    "",
    "the red seas are rather noisy, isn't it so? " * 9,
]
#: The most tokens of an encoder's input.
LIMIT = 72
ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
#: What Qwen3-Reranker's model card puts around a query and a document.
QUESTION = [
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n',
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {}\n<Document>: {}",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
]


def word_piece() -> Tokenizer:
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = ["the", "sea", "red", "is", "not", "##side", *",.?'", *string.ascii_lowercase]
    tokens = [*special, *words, *(f"##{letter}" for letter in "aefhinorsty")]
    tokenizer = Tokenizer(models.WordPiece({token: id for id, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    return tokenizer


def sentence_piece() -> bytes:
    """A unigram model whose map folds two ligatures."""
    with tempfile.TemporaryDirectory() as scratch:
        rules = Path(scratch) / "rules.tsv"
        rules.write_text("FB01\t66 69\nFB02\t66 6C\n")
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([QUERY, TEXTS[0], TEXTS[2], TEXTS[4], "fine seaside"] * 3),
            model_writer=model,
            vocab_size=64,
            hard_vocab_limit=False,
            normalization_rule_tsv=str(rules),
            minloglevel=2,
        )
    return model.getvalue()


def unigram(serialised: bytes) -> Tokenizer:
    """The tokenizer.json of a SentencePiece model, with XLM-R's four special tokens in front."""
    model = sentencepiece_model_pb2.ModelProto.FromString(serialised)
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [*((token, 0.0) for token in special), *((piece.piece, piece.score) for piece in model.pieces[3:])]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.normalizer = normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer


def byte_level() -> Tokenizer:
    """Qwen's kind, for the bytes of these texts, with "yes" and "no" as tokens."""
    to_symbols = pre_tokenizers.ByteLevel(False, use_regex=False)
    symbols = sorted(set(to_symbols.pre_tokenize_str("".join([*TEXTS, QUERY, *QUESTION]))[0][0]))
    merges = [("y", "e"), ("ye", "s"), ("n", "o")]
    tokens = [*symbols, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    split = pre_tokenizers.Split(Regex(vocabulary.split_pattern(Spec("qwen3", "f32"))), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_symbols])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(vocabulary.CONTROL)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in vocabulary.USER_DEFINED])
    return tokenizer


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n")


def new_folder(name: str, architecture: str, tokenizer: Tokenizer, **settings: Any) -> PreTrainedModel:  # noqa: ANN401
    """Saves a model with random weights that BF16 holds exactly, and with no more settings than these."""
    kind = getattr(transformers, architecture)
    settings |= {"vocab_size": tokenizer.get_vocab_size(), "architectures": [architecture]}
    model = kind(kind.config_class(**settings)).eval()
    for key, tensor in model.named_parameters():
        if "norm" in key.lower() and key.endswith("weight"):
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, 0.3)
        tensor.copy_(tensor.bfloat16())
    folder = FIXTURES / name
    write_json(folder / "config.json", {"model_type": model.config.model_type, **settings})
    write_json(folder / "tokenizer.json", json.loads(tokenizer.to_str()))
    save_tensors(folder, {key: tensor.bfloat16() for key, tensor in model.named_parameters()})
    return model


def add_modules(name: str, pooling_flag: str, *more: str) -> None:
    """Makes a folder one of sentence-transformers'."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", **{module: f"2_{module}" for module in more}}
    modules = [{"path": path, "type": f"sentence_transformers.models.{module}"} for module, path in paths.items()]
    write_json(FIXTURES / name / "modules.json", modules)
    write_json(FIXTURES / name / "1_Pooling/config.json", {f"pooling_mode_{pooling_flag}": True})


def convert(checkout: Path, name: str, pre_tokenizer: str, files: dict[str, bytes]) -> None:
    """Converts a copy of a folder that also has these files, which only the converter needs."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(FIXTURES / name, Path(scratch) / name)
        for file, contents in files.items():
            (folder / file).write_bytes(contents)
        llama_cpp_tools.convert_with_own_vocabulary(checkout, folder, FIXTURES / f"{name}.gguf", pre_tokenizer)


def run_encoder(model: PreTrainedModel, tokenizer: Tokenizer, text: str, second: str | None = None) -> Tensor:
    """The hidden states or the logits of one text or one pair."""
    tokenizer.enable_truncation(LIMIT)
    encoding = tokenizer.encode(text, second)
    return model(torch.tensor([encoding.ids]), token_type_ids=torch.tensor([encoding.type_ids]))[0][0]


def packed(rows: list[Tensor]) -> list[str]:
    """Each row's float32 values in base 64, as OpenAI's API gives them."""
    return [base64.b64encode(row.numpy().tobytes()).decode() for row in rows]


def make_encoders(checkout: Path) -> dict[str, list[str]]:
    tokenizer = word_piece()
    bert = ENCODER | {"max_position_embeddings": LIMIT, "layer_norm_eps": 1e-12}
    model = new_folder("bert", "BertModel", tokenizer, **bert)
    add_modules("bert", "mean_tokens", "Normalize")
    names = {"tokenizer_class": "BertTokenizer", "cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    convert(checkout, "bert", "bert-bge", {"tokenizer_config.json": json.dumps(names).encode()})
    states = [run_encoder(model, tokenizer, text) for text in TEXTS]
    assert 64 < len(states[2]) < LIMIT
    expected = {
        "bert": packed([torch.nn.functional.normalize(rows.mean(0), dim=0) for rows in states]),
        "bert-first-token": packed([rows[0] for rows in states]),
    }

    tokenizer = word_piece()
    one_layer = bert | {"num_hidden_layers": 1, "num_labels": 1}
    model = new_folder("bert-reranker", "BertForSequenceClassification", tokenizer, **one_layer)
    expected["bert-reranker"] = packed([run_encoder(model, tokenizer, QUERY, text) for text in TEXTS])
    expected["bert-reranker-long-query"] = packed([run_encoder(model, tokenizer, TEXTS[2], text) for text in TEXTS])

    pieces = sentence_piece()
    tokenizer = unigram(pieces)
    roberta = {"max_position_embeddings": LIMIT + 2, "pad_token_id": 1, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    model = new_folder("xlm-reranker", "XLMRobertaForSequenceClassification", tokenizer, **one_layer | roberta)
    convert(checkout, "xlm-reranker", "default", {"sentencepiece.bpe.model": pieces})
    expected["xlm-reranker"] = packed([run_encoder(model, tokenizer, QUERY, text) for text in TEXTS])
    return expected


def make_decoders(checkout: Path) -> dict[str, list[str]]:
    tokenizer = byte_level()
    sizes = ENCODER | {"num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 1024}
    sizes |= {"num_hidden_layers": 1, "tie_word_embeddings": True}
    settings = sizes | {"rms_norm_eps": 1e-6, "rope_theta": 1e6}

    def ids(*texts: str) -> Tensor:
        return torch.tensor([[id for text in texts for id in tokenizer.encode(text).ids]])

    model = new_folder("qwen3-embedding", "Qwen3Model", tokenizer, **settings)
    add_modules("qwen3-embedding", "lasttoken", "Normalize")
    write_json(FIXTURES / "qwen3-embedding/config_sentence_transformers.json", {"prompts": {"query": QUERY}})
    last_states = [model(ids(QUERY + text, "<|endoftext|>"))[0][0, -1] for text in TEXTS]
    expected = {"qwen3-embedding": packed([torch.nn.functional.normalize(row[:12], dim=0) for row in last_states])}

    model = new_folder("qwen3-reranker", "Qwen3ForCausalLM", tokenizer, **settings)
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": vocabulary.EOS}
    convert(checkout, "qwen3-reranker", "qwen2", {"tokenizer_config.json": json.dumps(names).encode()})
    opening, question, closing = QUESTION
    logits = [model(ids(opening, question.format(QUERY, text), closing))[0][0, -1] for text in TEXTS]
    yes, no = map(tokenizer.token_to_id, ["yes", "no"])
    return expected | {"qwen3-reranker": packed([row[[yes]] - row[[no]] for row in logits])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a checkout of llama.cpp, for its converter")
    checkout = parser.parse_args().llama_cpp
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    expected = make_encoders(checkout) | make_decoders(checkout)
    write_json(FIXTURES / "expected.json", {"query": QUERY, "texts": TEXTS, "rows": expected})


if __name__ == "__main__":
    main()
