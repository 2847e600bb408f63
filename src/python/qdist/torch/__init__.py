"""State dicts, and inference-only embedding modules, that come straight from a .qd archive."""

from qdist.torch._embeddings import Embedding, EmbeddingBag
from qdist.torch._weights import UnmatchedKeys, load_into, load_state_dict

__all__ = ["Embedding", "EmbeddingBag", "UnmatchedKeys", "load_into", "load_state_dict"]
