"""Embeddings and reranking, against transformers."""

import base64
import json

import numpy as np
import pytest

import tensorweld
from conftest import FIXTURES, FLOAT_MODE

EXPECTED = json.loads((FIXTURES / "retrieval/expected.json").read_text())
TEXTS = EXPECTED["texts"]


def load(name):
    """A fixture, and its row for each of TEXTS."""
    rows = [np.frombuffer(base64.b64decode(row), np.float32) for row in EXPECTED["rows"][name]]
    return tensorweld.load(FIXTURES / "retrieval" / name, **FLOAT_MODE), np.array(rows)


def test_vectors_come_as_one_array():
    model, expected = load("bert")
    vectors = model.embed(iter(TEXTS), truncate=True)
    np.testing.assert_allclose(vectors, expected, atol=1e-4, strict=True)
    assert np.array_equal(model.embed(TEXTS[0]), vectors[0])
    assert model.embed([]).shape == (0, model.embedding_size)

    leading = expected[0, :4]
    assert model.embed(TEXTS[0], dimensions=4) == pytest.approx(leading / np.linalg.norm(leading), abs=1e-4)
    with pytest.raises(tensorweld.ContextOverflowError, match="input 1: "):
        model.embed([TEXTS[0], TEXTS[-1]])


def test_scores_come_in_the_order_of_the_documents():
    model, expected = load("bert-reranker")
    scores = model.rerank(EXPECTED["query"], TEXTS, truncate=True, sigmoid=False)
    np.testing.assert_allclose(scores, expected[:, 0], atol=1e-4, strict=True)
    with pytest.raises(tensorweld.InvalidArgumentError, match="embed"):
        model.embed(TEXTS[0])
