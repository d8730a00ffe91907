"""Corpora in the forms that users have them, as shards of sentence pairs that can be read more than once."""

from seqloom.data.sources.corpus import Chunk, Corpus, Pair, Shard, in_chunks, open_corpora

__all__ = ["Chunk", "Corpus", "Pair", "Shard", "in_chunks", "open_corpora"]
