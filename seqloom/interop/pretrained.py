"""Loads a Hugging Face model into our own, exactly or not at all. It needs no transformers, and runs no code."""

import json
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from seqloom.config import ModelConfig, check
from seqloom.config.schema import flatten
from seqloom.data.pairs import LengthStats
from seqloom.data.tokenizers.pretrained import PretrainedTokenizer
from seqloom.data.tokenizers.subword import SPECIAL_IDS, SubwordTokenizer
from seqloom.data.vocabulary import Vocabulary
from seqloom.inference.model_folder import CONFIG, load_weights, with_weights
from seqloom.interop.families import FAMILIES, T5, Family
from seqloom.model.positions import sinusoids
from seqloom.model.transformer import Transformer
from seqloom.tasks import TrainedModel
from seqloom.tasks.translation import TranslationModel, TranslationTask
from seqloom.utils.errors import SeqloomError, service_error
from seqloom.utils.files import reading

_OWN_PAD = "<filler>"  # our PAD, where the model's own pad token is its start

_TOKENIZER_FILES = ["*.spm", "spiece.model", "*vocab.json", "tokenizer_config.json", "added_tokens.json"]
_WEIGHT_FILES = "model.safetensors", "model-*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin"
_LONGEST = 512  # tokens, as T5 and OPUS-MT were trained on
_TARGET_SLACK = 20  # tokens, by a guess
_BF16_ROUNDING = 2**-8
# A key's bias cancels in the softmax, and transformers ignores this leftover of the first T5 files too.
_WITHOUT_EFFECT = re.compile(r"k_proj\.bias|EncDecAttention\.relative_attention_bias")


def is_pretrained(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and "model_type" in _json(folder / CONFIG)


def download(name: str) -> Path:
    """Downloads a model into Hugging Face's own cache, which `HF_HUB_OFFLINE=1` is served from."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository, _, revision = name.partition("@")

    def fetch(*patterns: str) -> Path:
        try:
            return Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns)))
        except Exception as error:  # the client passes on those of HTTP and of the disk as they are
            cause = str(error).strip().partition("\n")[0]
            raise service_error(f"{name} is not a folder here, and the hub did not serve it: {cause}", error) from None

    with disable_progress_bars():
        folder = fetch(CONFIG, *_TOKENIZER_FILES)
    _family(name, _json(folder / CONFIG))  # before the large files
    for pattern in _WEIGHT_FILES:
        if "*" in pattern or not (folder / pattern).exists():  # shards may have come in part
            fetch(pattern)
        if any(folder.glob(pattern)):
            break
    return folder


def load_pretrained(folder: Path, name: str) -> TranslationModel:
    settings = flatten(_json(folder / CONFIG))
    family = _family(name, settings)
    settings = {"num_decoder_layers": settings.get("num_layers"), **family.defaults} | {
        key: value for key, value in settings.items() if value is not None or key not in family.keys
    }
    state = _read_weights(folder)
    with reading(folder, KeyError):
        tables, tied = _take_tables(family, settings, state)
        vocabulary, (source_rows, target_rows) = _vocabulary(folder, family, settings, tables)
        start_is_pad = vocabulary.target.token_list[0] == _OWN_PAD
        tables["output_bias"] = state.pop("final_logits_bias", torch.zeros(1, len(tables["output"])))[0]
        config = _config(name, family, settings, tie_embeddings=tied, predict_pad=not start_is_pad)
        for role, table in tables.items():
            state[role] = table[source_rows if role == "source" else target_rows]
        longest = min(_LONGEST, settings.get("max_position_embeddings", _LONGEST))

        task = TranslationTask(config)

        def build() -> Transformer:
            return task.build_model(vocabulary, longest)

        with torch.device("meta"):
            names = list(build().state_dict())
        weights = {ours: _take(family, config, ours, state) for ours in names}
    _check_leftovers(name, config, {key: value for key, value in state.items() if key not in tables})
    with reading(folder, RuntimeError):
        model = with_weights(build, weights)
    return TrainedModel(task, model.eval(), vocabulary, LengthStats(longest, _TARGET_SLACK))


def _family(name: str, settings: dict[str, Any]) -> Family:
    if (kind := settings.get("model_type")) not in FAMILIES:
        raise SeqloomError(f"{name}: model_type is {kind}, and seqloom loads {', '.join(FAMILIES)}")
    return FAMILIES[kind]


def _config(name: str, family: Family, settings: dict[str, Any], **found: object) -> ModelConfig:
    """Our config for its settings. One that would not be written back as it was read is refused."""
    key = family.activation_keys[0]
    theirs = settings[key]
    activation = next((ours for ours, names in family.activations.items() if theirs in names), None)
    if activation is None:
        raise SeqloomError(f"{name}: {key}={theirs} cannot be loaded exactly")
    options = {option: values[0] for option, values in family.takes.items()}
    options |= {option: settings[key] for key, option in family.keys.items()} | {"activation": activation}
    config = check(ModelConfig, options | found)
    for key, value in family.layer_settings(config).items():
        if settings.get(key) != (theirs if key in family.activation_keys else value):
            raise SeqloomError(
                f"{name}: {key}={settings.get(key)} cannot be loaded exactly; it would have to be {value}"
            )
    return config


def _read_weights(folder: Path) -> dict[str, Tensor]:
    paths = next((found for pattern in _WEIGHT_FILES if (found := sorted(folder.glob(pattern)))), None)
    if not paths:
        raise SeqloomError(f"{folder} has no model.safetensors or pytorch_model.bin")
    state: dict[str, Tensor] = {}
    for path in paths:
        with reading(path, SafetensorError, RuntimeError, EOFError, TypeError):
            try:
                state |= torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_weights(path)
            except pickle.UnpicklingError:
                raise SeqloomError(f"{path} holds more than weights, and loading it could run code") from None
    return {name: value.float() for name, value in state.items()}


def _take_tables(
    family: Family, settings: dict[str, Any], state: dict[str, Tensor]
) -> tuple[dict[str, Tensor], bool | str]:
    """Each role's table, and which are tied. A file may hold a tied one once, or under each name."""
    shared = state.pop(family.shared or "", None)
    own = {role: state.pop(name, None) for role, name in family.tables.items()}
    has_input_table = shared is not None or own["target"] is not None
    if family.has_stale_output and has_input_table and settings.get("tie_word_embeddings", True):
        own["output"] = None  # old OPUS-MT files have a stale one, which their transformers never used
    fallbacks = {
        "source": [shared, own["target"], own["output"]],
        "target": [shared, own["output"]],
        "output": [own["target"], shared],
    }
    tables = {}
    for role, others in fallbacks.items():
        if (table := next((each for each in (own[role], *others) if each is not None), None)) is None:
            raise KeyError(family.tables[role])
        tables[role] = table
    inputs, output = (torch.equal(tables[role], tables["target"]) for role in ("source", "output"))
    if family is T5:
        scaled = settings.get("scale_decoder_outputs", settings.get("tie_word_embeddings", True))
        output = output and inputs and scaled
        tables["output"] = tables["output"] * (settings["d_model"] ** -0.5 if scaled and not output else 1)
    separate = len(tables["source"]) != len(tables["target"]) or not settings.get("share_encoder_decoder_embeddings", 1)
    if output and (inputs or separate):
        return tables, True
    return tables, "inputs" if inputs else False


def _take(family: Family, config: ModelConfig, ours: str, state: dict[str, Tensor]) -> Tensor:
    """One of our weights, taken out of its `state`."""
    if ours.startswith("embeddings."):
        ours = ours.split(".")[1].replace("shared", "target")
    factor, shift = family.conversion(ours, config)
    return ((state[ours] if ours in state else state.pop(family.weight_name(ours, config))) - shift) / factor


def _check_leftovers(name: str, config: ModelConfig, state: dict[str, Tensor]) -> None:
    for key, value in state.items():
        if "embed_positions" in key:
            usable = torch.allclose(value, sinusoids(torch.arange(len(value)), config.d_model), atol=_BF16_ROUNDING)
        else:
            usable = bool(_WITHOUT_EFFECT.search(key))
        if not usable:
            raise SeqloomError(f"{name}: its weight {key} has no place in seqloom's model")


def _vocabulary(
    folder: Path, family: Family, settings: dict[str, Any], tables: dict[str, Tensor]
) -> tuple[Vocabulary, list[list[int]]]:
    """Its vocabulary with our special ids first. Also, for the source and the target, its row for each of our ids."""
    options = _json(folder / "tokenizer_config.json")
    added = {token["content"]: int(index) for index, token in options.get("added_tokens_decoder", {}).items()}
    added |= _json(folder / "added_tokens.json")
    if family is T5 and not (folder / "source.spm").exists():
        splitter = _sentencepiece(folder / "spiece.model")
        tokens = splitter.tokens_of(range(len(splitter)))
        tokens += [f"<extra_id_{number}>" for number in reversed(range(options.get("extra_ids", 100)))]
        splitters = [splitter, splitter]
        ids_by_side = [{token: index for index, token in enumerate(tokens)}] * 2
    else:
        splitters = [_sentencepiece(folder / f"{side}.spm") for side in ("source", "target")]
        target_file = "target_vocab.json" if options.get("separate_vocabs") else "vocab.json"
        ids_by_side = [_json(folder / name, needed=True) for name in ("vocab.json", target_file)]

    rows_by_side = []
    token_lists = []
    for ids, side in zip(ids_by_side, ("source", "target"), strict=True):
        size = len(tables[side])
        pad, start, eos = (settings[f"{role}_token_id"] for role in ("pad", "decoder_start", "eos"))
        special = [pad, start, eos, ids["<unk>"]]  # in the order of SPECIAL_IDS
        are_distinct = len(set(special[1:])) == len(special[1:])
        if not are_distinct or not all(isinstance(each, int) and 0 <= each < size for each in special):
            raise SeqloomError(
                f"{folder}: the pad, start, end and unknown tokens have ids {special}, which cannot be used"
            )
        rows = special + [row for row in range(size) if row not in special]
        tokens_by_id = {index: token for token, index in (added | ids).items()}
        token_list = [tokens_by_id.get(row, f"<unused_{row}>") for row in rows]
        if pad == start:
            token_list[SPECIAL_IDS.pad] = _OWN_PAD
        rows_by_side.append(rows)
        token_lists.append(tuple(token_list))

    ordinary_tokens = token_lists[0][len(SPECIAL_IDS) :]
    symbols = [token for token in ordinary_tokens if token in added or token.startswith("<extra_id_")]
    distinct_sides = dict.fromkeys(zip((each.proto for each in splitters), token_lists, strict=True))
    tokenizers = tuple(PretrainedTokenizer(*side).with_symbols(symbols) for side in distinct_sides)
    return Vocabulary(tokenizers, _prefixes(settings, token_lists[0]), accepts_any_prefix=True), rows_by_side


def _prefixes(settings: dict[str, Any], source_tokens: tuple[str, ...]) -> tuple[str, ...]:
    """The prefixes that its files show: an export's own, T5's tasks, or Marian's language codes."""
    if settings.get("source_prefixes"):
        return tuple(settings["source_prefixes"])
    tasks = [value.strip() for key, value in settings.items() if re.fullmatch(r"task_specific_params\..*\.prefix", key)]
    codes = [token for token in source_tokens if re.fullmatch(">>.*<<", token)]
    return (*tasks, *codes) if len(tasks) + len(codes) > 1 else ("",)


def _sentencepiece(path: Path) -> SubwordTokenizer:
    if not path.is_file():
        raise SeqloomError(f"{path} is missing: seqloom needs the model's SentencePiece file, not only tokenizer.json")
    return SubwordTokenizer.load(path)


def _json(path: Path, needed: bool = False) -> dict[str, Any]:
    with reading(path, ValueError, TypeError):
        return dict(json.loads(path.read_bytes())) if needed or path.exists() else {}
