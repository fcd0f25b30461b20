"""LangChain's OpenAI embeddings. Only .ci/slow installs the package."""

import numpy as np
import pytest

from conftest import KEY

langchain_openai = pytest.importorskip("langchain_openai")


def test_documents_and_a_query_get_their_vectors(embedder):
    server, texts, vectors = embedder
    # With that check, LangChain would send the ids of OpenAI's tokenizer in place of the texts.
    embeddings = langchain_openai.OpenAIEmbeddings(
        model="bert", base_url=f"{server.url}/v1", api_key=KEY, check_embedding_ctx_length=False
    )
    np.testing.assert_allclose(embeddings.embed_documents(texts), vectors, atol=1e-4)
    np.testing.assert_allclose(embeddings.embed_query(texts[1]), vectors[1], atol=1e-4)
