"""Corpora in the forms that users have them, as shards of examples that can be read more than once.

To add a file format, write its reader beside `delimited.py`, and give it a line in `formats.py`.
"""

from seqloom.data.sources.cells import Example, Source
from seqloom.data.sources.corpus import Chunk, Corpus, Shard, in_chunks, open_corpora

__all__ = ["Chunk", "Corpus", "Example", "Shard", "Source", "in_chunks", "open_corpora"]
