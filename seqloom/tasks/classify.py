"""`classify`: a label for a text."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from seqloom.config import SearchConfig
from seqloom.data.pairs import Pairs
from seqloom.data.vocabulary import Vocabulary
from seqloom.tasks.base import TrainedModel
from seqloom.tasks.labels import ANY_LABEL, LabelTask, PooledEncoder, best_labels, label_log_probs
from seqloom.utils.iteration import chunked


class ClassificationTask(LabelTask):
    name = "classify"
    drops_long_examples = False

    def split_long(self, vocabulary: Vocabulary, pairs: Pairs, max_length: int) -> Pairs:
        """A long text is learned in the parts that it is later judged in, each with the text's label."""
        is_long = pairs.lengths[:, 0] > max_length
        if not is_long.any():
            return pairs
        parts = []
        for start, (length, _) in zip(pairs.starts[is_long], pairs.lengths[is_long], strict=True):
            *ids, eos, label = pairs.tokens[start : start + length + 1].tolist()
            parts += [([*part, eos], [label]) for part in chunked(ids, max_length - 1)]
        return Pairs.join([pairs.take(np.flatnonzero(~is_long)), Pairs.from_lists(parts)])

    def predict(
        self, trained: TrainedModel[PooledEncoder], sources: Sequence[str], options: SearchConfig, first_index: int = 0
    ) -> list[str]:
        """A long text is judged in parts, each weighted by its length. A blank gives a blank."""
        tokenizer = trained.vocabulary.source
        texts = tokenizer.encode(sources, eos=False)
        parts = [(row, part) for row, ids in enumerate(texts) for part in chunked(ids, trained.model.max_length - 1)]
        pairs = Pairs.from_lists([([*ids, tokenizer.special.eos], [ANY_LABEL]) for _, ids in parts])
        totals: dict[int, Tensor] = {}
        for (row, ids), log_probs in zip(parts, label_log_probs(trained, pairs, options.batch_tokens), strict=True):
            totals[row] = len(ids) * log_probs + totals.get(row, 0)
        return [best_labels(trained.vocabulary, totals[row])[0] if row in totals else "" for row in range(len(texts))]
