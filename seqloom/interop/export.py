"""Writes a model for another library, and hands it over only if that library then computes what we do."""

from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import numpy as np
import torch

from seqloom.batch import Batch, Packed
from seqloom.config import SearchConfig
from seqloom.config.types import is_hub_name
from seqloom.data.prefixes import with_prefix
from seqloom.data.vocabulary import SOURCE_SIDE
from seqloom.generation.search import search
from seqloom.inference.model_folder import is_model_folder
from seqloom.interop import to_ctranslate2, to_transformers
from seqloom.tasks.translation import TranslationModel
from seqloom.utils.errors import SeqloomError
from seqloom.utils.files import commit

FORMATS = {"hf": to_transformers, "ctranslate2": to_ctranslate2}
CARD = "README.md"
_TITLE = "# A translator made with seqloom"

# The most by which a token's log-probability may differ, on average.
_TOLERANCES = {"float32": 1e-3, "float16": 0.03, "int8": 0.5}
_PROBES = "A dog runs on the beach.", "Zwölf  Äpfel, 3.5 km & 50%!", "今天天气很好，对吗？", "<s> x </s> <unk> <pad>"
_RANDOM_PROBES = 8
_PROBE_TOKENS = 24


def export(
    trained: TranslationModel, folder: Path, form: str, precision: str = "float32", force: bool = False
) -> float:
    """Writes the export, and returns its mean difference in log-probability. `force` replaces an earlier export."""
    for option, value, known in (("format", form, FORMATS), ("quantization", precision, _TOLERANCES)):
        if value not in known:
            raise SeqloomError(f"{option}: {value} is none of {', '.join(known)}")
    writer = FORMATS[form]
    if not find_spec(writer.LIBRARY):
        raise SeqloomError(f"this export needs {writer.LIBRARY}: install seqloom's `export` extra")
    _check_room(folder, writer, force)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", f".{folder.name}.", folder if folder.exists() else folder.parent) as name:
        scratch = Path(name)
        writer.write(trained, scratch, precision)
        difference = _difference(trained, writer, scratch)
        if not difference <= _TOLERANCES[precision]:
            raise SeqloomError(
                f"{writer.LIBRARY} differs from seqloom by {difference:.2g} in a token's log-probability, where "
                f"{precision} allows {_TOLERANCES[precision]}, so nothing was exported"
            )
        (scratch / CARD).write_text(_card(trained, writer, scratch, precision, difference), encoding="utf-8")
        folder.mkdir(exist_ok=True)
        for stale in writer.FILES:  # left by another model, they would be loaded with this one
            (folder / stale).unlink(missing_ok=True)
        for path in list(scratch.iterdir()):
            commit(path, folder / path.name)
    return difference


def _check_room(folder: Path, writer: ModuleType, force: bool) -> None:
    """Refuses a folder in which the export would destroy something."""
    if (folder / "run.json").exists() or is_model_folder(folder):
        raise SeqloomError(f"{folder} holds a seqloom run or model: export to another folder")
    for other in FORMATS.values():
        if other is not writer and any(any(folder.glob(pattern)) for pattern in other.WEIGHT_FILES):
            raise SeqloomError(f"{folder} holds a model for {other.LIBRARY}, whose config.json this would replace")
    card = folder / CARD
    if force and card.is_file() and _TITLE.encode() not in card.read_bytes():
        raise SeqloomError(f"{card} is not from an export, and would be replaced: move it, or export to another folder")
    if folder.exists() and any(folder.iterdir()) and not force:
        raise SeqloomError(f"{folder} is not empty; --force replaces the files of an export there, and keeps the rest")


@torch.no_grad()
def _difference(trained: TranslationModel, writer: ModuleType, folder: Path) -> float:
    """The mean difference of log-probabilities, on odd text and random tokens, with our own translations of them."""
    model = trained.model
    vocabulary = trained.vocabulary
    source_special = vocabulary.source.special
    target_special = vocabulary.target.special
    shape = _RANDOM_PROBES, _PROBE_TOKENS // 2
    random_ids = np.random.default_rng(0).integers(max(source_special) + 1, len(vocabulary.source), shape)
    texts = [*_PROBES, *(vocabulary.source.decode(ids).strip() for ids in random_ids.tolist())]
    lines = [with_prefix(prefix, text) for prefix, text in zip(cycle(vocabulary.prefixes), texts)]
    encoded = vocabulary.source.encode(lines)
    if writer is to_transformers:
        for line, ids, theirs in zip(lines, encoded, to_transformers.tokenize(folder, lines), strict=True):
            if theirs != [each - model.first_class for each in ids]:
                raise SeqloomError(
                    f"transformers' tokenizer would cut {line!r} otherwise than in training, so nothing was exported. "
                    "It takes a prefix like >>de<< as Marian does: use --format ctranslate2, or a prefix like <2de>"
                )

    sources = [[*ids[:-1][: model.max_length - 1], source_special.eos] for ids in encoded]
    limits = torch.full((len(lines),), min(_PROBE_TOKENS, model.max_length))
    found = search([model], Packed.from_lists(sources), limits, SearchConfig(beam=1), target_special)
    targets = [[*best.ids, target_special.eos] for [best] in found]
    ours = model(Batch.from_lists(sources, targets, start_id=vocabulary.start_id)).log_probs.numpy()
    source_tokens = [vocabulary.source.tokens_of(ids) for ids in sources]
    target_tokens = [vocabulary.target.tokens_of(ids) for ids in targets]
    return float(np.abs(np.concatenate(writer.log_probs(folder, source_tokens, target_tokens)) - ours).mean())


def _card(trained: TranslationModel, writer: ModuleType, folder: Path, precision: str, difference: float) -> str:
    """The export's README.md."""
    config = trained.model.config
    prefixes = [each for each in trained.vocabulary.prefixes if each]
    base = f"base_model: {config.init.partition('@')[0]}\n" if config.init and is_hub_name(config.init) else ""
    usage = writer.USAGE if any(folder.glob(f"{SOURCE_SIDE}*")) else writer.USAGE.replace(SOURCE_SIDE, "")
    if trained.vocabulary.source.token_list and any(prefix.startswith(">>") for prefix in prefixes):
        usage = usage.replace(to_ctranslate2.TOKENIZE, to_ctranslate2.TOKENIZE_AFTER_CODE)
    parameters = sum(each.numel() for each in trained.model.parameters())
    listed = "".join(f"\n    {prefix!r}" for prefix in prefixes)
    paragraphs = [
        f"---\nlibrary_name: {writer.LIBRARY}\npipeline_tag: translation\n{base}---",
        _TITLE,
        f"It has {config.encoder_layers}+{config.decoder_layers} layers of width {config.d_model}, and "
        f"{parameters:,} parameters in {precision}. On the sentences that the export was checked with, its "
        f"log-probabilities differ from seqloom's by {difference:.1g} for each token.",
        f"With this folder's name in `folder`, and a list of sentences in `lines`:\n\n```python\n{usage}\n```",
    ]
    if prefixes:
        paragraphs.append(f"Begin each line with a prefix from training, and a space:\n{listed}")
    longest = trained.length_stats.longest_source
    paragraphs.append(f"No source in training had over {longest} tokens: split longer text into sentences.")
    return "\n\n".join(paragraphs) + "\n"
