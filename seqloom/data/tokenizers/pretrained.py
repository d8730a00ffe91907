"""The tokenizer of a pretrained model: SentencePiece splits the text, and a list of tokens gives the ids."""

import json
import re
from collections.abc import Sequence

from seqloom.data.tokenizers.subword import SubwordTokenizer, threads_for

TOKEN_LIST_FILE = "pieces.json"

_LANGUAGE_CODE = re.compile(">>.*?<<")


class PretrainedTokenizer(SubwordTokenizer):
    """As in Marian, a language code such as >>fr<< at the start of a line is a token by itself."""

    def __init__(self, proto: bytes, token_list: Sequence[str]) -> None:
        super().__init__(proto)
        self.token_list = tuple(token_list)
        self._ids = {token: index for index, token in enumerate(token_list) if index not in self.special}

    def __len__(self) -> int:
        return len(self.token_list)

    def encode(self, lines: Sequence[str], eos: bool = True) -> list[list[int]]:
        codes = [self._language_code(line) for line in lines]
        texts = [line[len(code) :] for line, code in zip(lines, codes, strict=True)]
        split = self._processor.encode(texts, out_type=str, num_threads=threads_for(lines))
        encoded = []
        for code, tokens in zip(codes, split, strict=True):
            ids = [self.id_of(token) for token in ([code, *tokens] if code else tokens)]
            encoded.append([*ids, self.special.eos] if eos else ids)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without UNK. SentencePiece passes on a token that only the other side knows, with its ▁."""
        tokens = self.tokens_of([each for each in ids if each not in self.special])
        return self._processor.decode_pieces(tokens).replace("▁", " ")

    def tokens_of(self, ids: Sequence[int]) -> list[str]:
        return [self.token_list[each] for each in ids]

    def id_of(self, token: str) -> int:
        return self._ids.get(token, self.special.unk)

    def subwords(self) -> dict[str, int]:
        return {token: self._ids[token] for token in super().subwords() if token in self._ids}

    def with_symbols(self, symbols: Sequence[str]) -> "PretrainedTokenizer":
        new = [symbol for symbol in symbols if symbol not in self._ids]
        return PretrainedTokenizer(super().with_symbols(symbols).proto, [*self.token_list, *new])

    @property
    def files(self) -> dict[str, bytes]:
        return super().files | {TOKEN_LIST_FILE: json.dumps(self.token_list, ensure_ascii=False).encode()}

    def _language_code(self, line: str) -> str:
        found = _LANGUAGE_CODE.match(line)
        return found[0] if found and found[0] in self._ids else ""
