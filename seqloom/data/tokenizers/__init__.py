"""Tokenizers: the protocol in `base`, our SentencePiece one in `subword`, and a hub model's in `pretrained`."""

from seqloom.data.tokenizers.base import SpecialIds, Tokenizer

__all__ = ["SpecialIds", "Tokenizer"]
