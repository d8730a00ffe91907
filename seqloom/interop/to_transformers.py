"""A folder that stock `AutoModelForSeq2SeqLM` and `AutoTokenizer` load."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqloom.inference.model_folder import CONFIG, WEIGHTS, save_tensors
from seqloom.interop.families import FAMILIES, Family
from seqloom.interop.positions import max_positions
from seqloom.model.positions import sinusoids
from seqloom.tasks.translation import TranslationModel, longest_target, writes_unknown
from seqloom.utils.errors import SeqloomError

LIBRARY = "transformers"
WEIGHT_FILES = "*.safetensors", "pytorch_model*.bin"
FILES = WEIGHTS, CONFIG, "tokenizer.json", "added_tokens.json", "special_tokens_map.json", "target_vocab.json"
USAGE = """\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)
outputs = model.generate(**tokenizer(lines, padding=True, return_tensors="pt"))
translations = tokenizer.batch_decode(outputs, skip_special_tokens=True)"""


def family_for(trained: TranslationModel) -> Family:
    """The stock class that holds this model. If none does, the nearest one's objections are given."""
    config = trained.model.config
    objections = {}
    ours = dict(config) | {"d_head": None if config.heads * config.head_dim == config.d_model else config.d_head}
    for family in FAMILIES.values():
        takes = {**family.takes, "activation": tuple(family.activations)}
        found = [
            f"model.{key}={ours[key]} (it has {' or '.join(map(str, values))})"
            for key, values in takes.items()
            if ours[key] not in values
        ]
        if not trained.vocabulary.is_joint and len(family.size_keys) == 1:
            found.append("data.vocabulary=separate (it has one for both sides)")
        if not found:
            return family
        objections[family.architecture] = found
    nearest = min(objections, key=lambda name: (len(objections[name]), "norm=" in str(objections[name])))
    raise SeqloomError(
        f"no stock class in transformers holds this model. The nearest, {nearest}, cannot take "
        f"{', '.join(objections[nearest])}. --format ctranslate2 takes more layouts"
    )


def write(trained: TranslationModel, folder: Path, precision: str) -> None:
    if precision != "float32":
        raise SeqloomError(f"--quantization {precision} is for ctranslate2; transformers takes a dtype when it loads")
    family = family_for(trained)
    save_tensors(_weights(family, trained), folder / WEIGHTS)

    # The export has no rows below `first_class`, so its ids are lower. Its start token is then its PAD too.
    pad, bos, eos, unk = (max(0, each - trained.model.first_class) for each in trained.vocabulary.target.special)
    special = {"pad_token_id": pad, "decoder_start_token_id": bos, "eos_token_id": eos, "bos_token_id": bos}
    _write_json(folder / CONFIG, _nested(_settings(family, trained, special)))
    suppressed = {pad, bos} if writes_unknown(trained) else {pad, bos, unk}
    search = {
        "num_beams": 5,
        "max_length": longest_target(trained) + 1,
        "suppress_tokens": sorted(suppressed),
        "begin_suppress_tokens": [eos],
    }
    _write_json(folder / "generation_config.json", special | search)
    _write_tokenizer(trained, folder)


def tokenize(folder: Path, lines: list[str]) -> list[list[int]]:
    """The ids that the exported tokenizer gives."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")  # which encoding does not use
        return _quiet_library().AutoTokenizer.from_pretrained(folder)(lines)["input_ids"]


@torch.no_grad()
def log_probs(folder: Path, sources: list[list[str]], targets: list[list[str]]) -> list[list[float]]:
    """The exported model's log-probability of each target token. Both sides end with EOS."""
    model = _quiet_library().AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    found = []
    tables = [json.loads(path.read_bytes()) for path in sorted(folder.glob("*vocab.json"))]  # the target's first
    for source, target in zip(sources, targets, strict=True):
        ids = [tables[-1][token] for token in source]
        labels = [tables[0][token] for token in target]
        inputs = torch.tensor([[model.generation_config.decoder_start_token_id, *labels[:-1]]])
        logits = model(input_ids=torch.tensor([ids]), decoder_input_ids=inputs).logits[0]
        found.append(logits.log_softmax(-1)[range(len(labels)), labels].tolist())
    return found


def _quiet_library() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _weights(family: Family, trained: TranslationModel) -> dict[str, Tensor]:
    model = trained.model
    config = model.config

    def converted(name: str, value: Tensor) -> Tensor:
        factor, shift = family.conversion(name, config)
        return value.detach() * factor + shift

    ours = {name: value for name, value in model.state_dict().items() if not name.startswith("embeddings.")}
    if family.always_has_biases:
        linear = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
        ours = {f"{name}.bias": torch.zeros(module.out_features) for name, module in linear.items()} | ours
        ours["output_bias"] = ours.get("output_bias", torch.zeros(model.vocab_size))[None, model.first_class :]
    if family.stores_sinusoids and config.positions == "sinusoidal":
        table = sinusoids(torch.arange(max_positions(trained.model)), config.d_model)
        ours |= {f"{stack}.positions.table.weight": table for stack in ("encoder", "decoder")}
    weights = {family.weight_name(name, config): converted(name, value) for name, value in ours.items()}

    names = dict(family.tables)
    if config.tie_embeddings is True:
        del names["output"]
    if family.shared and trained.vocabulary.is_joint:
        keeps_one = config.tie_embeddings is True or family.always_ties_inputs
        names = {role: name for role, name in names.items() if role == "output" or not keeps_one}
        weights[family.shared] = converted("target", model.embedding("target").weight)
    weights |= {name: converted(role, model.embedding(role).weight) for role, name in names.items()}
    tables = {family.shared, *names.values()}
    return {name: value[model.first_class :] if name in tables else value for name, value in weights.items()}


def _settings(family: Family, trained: TranslationModel, special: dict[str, int]) -> dict[str, Any]:
    model = trained.model
    vocabulary = trained.vocabulary
    config = model.config
    settings = {"model_type": family.model_type, "architectures": [family.architecture], "is_encoder_decoder": True}
    settings |= {key: len(getattr(vocabulary, side)) - model.first_class for key, side in family.size_keys.items()}
    settings |= {"tie_word_embeddings": config.tie_embeddings is True, "source_prefixes": vocabulary.prefixes}
    settings |= family.export_settings(special, max_positions(model), vocabulary.is_joint)
    return settings | special | family.layer_settings(config)


def _write_tokenizer(trained: TranslationModel, folder: Path) -> None:
    """Writes Marian's tokenizer, the stock one that runs SentencePiece itself, and so splits as training did."""
    vocabulary = trained.vocabulary
    first = trained.model.first_class
    special = vocabulary.target.special
    for side, name in (("source", "vocab.json"), ("target", "target_vocab.json")):
        tokenizer = getattr(vocabulary, side)
        (folder / f"{side}.spm").write_bytes(tokenizer.proto)
        if side == "source" or not vocabulary.is_joint:
            tokens = tokenizer.tokens_of(range(first, len(tokenizer)))
            _write_json(folder / name, {token: index for index, token in enumerate(tokens)})
    pad, start, end, unknown = vocabulary.target.tokens_of(
        [max(special.pad, first), special.bos, special.eos, special.unk]
    )
    options: dict[str, Any] = {"pad_token": pad, "bos_token": start, "eos_token": end, "unk_token": unknown}
    options |= {"tokenizer_class": "MarianTokenizer", "separate_vocabs": not vocabulary.is_joint}
    options |= {"split_special_tokens": True, "clean_up_tokenization_spaces": False}
    _write_json(folder / "tokenizer_config.json", options | {"model_max_length": max_positions(trained.model)})


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return nested


def _write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
