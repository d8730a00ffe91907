"""Exports, run in the real libraries."""

import re
import shutil
from dataclasses import replace

import ctranslate2
import pytest
import torch
from stock import open_stock, save_marian, save_t5, stock_scores
from support import ROTARY, TRANSLATION_PRESETS, cli, random_model, snapshot

import seqloom
from seqloom import SeqloomError
from seqloom.config import load_config
from seqloom.data.pairs import LengthStats
from seqloom.data.tokenizers.training import train_bpe
from seqloom.data.vocabulary import Vocabulary
from seqloom.inference.translator import Translator
from seqloom.interop import export as exporting
from seqloom.interop import to_ctranslate2
from seqloom.tasks import TrainedModel, TranslationTask
from seqloom.tasks.translation import generate

SIZES = {"d_model", "heads", "d_ff", "encoder_layers", "decoder_layers", "dropout"}
RELATIVE = {"positions": "relative", "norm_type": "rms", "bias": False, "relative_buckets": 8, "relative_distance": 9}
SEPARATE = {"source_vocab": True}
IN_BOTH = {name: load_config(name).model.model_dump(exclude=SIZES) for name in TRANSLATION_PRESETS} | {
    "marian-gelu": {"norm": "post", "activation": "gelu", "bias": False, "scale_embeddings": False},
    "marian-swish": {"norm": "post", "activation": "swish", "output_bias": True, "predict_pad": False},
    "marian-untied": {"norm": "post", "tie_embeddings": False},
    "marian-separate": {"norm": "post", **SEPARATE},
    "marian-separate-untied": {"norm": "post", "tie_embeddings": False, **SEPARATE},
    "pegasus-learned": {"positions": "learned", "activation": "gelu", "output_bias": True},
    "pegasus-untied": {"tie_embeddings": False},
    "pegasus-inputs": {"tie_embeddings": "inputs"},
    "t5": RELATIVE,
    "t5-gelu": RELATIVE | {"activation": "gelu", "predict_pad": False},
    "t5-swiglu": RELATIVE | {"activation": "swiglu"},
    "t5-flan": RELATIVE | {"activation": "geglu_tanh", "tie_embeddings": "inputs", "d_head": 6},
    "t5gemma-geglu": ROTARY | {"activation": "geglu", "tie_embeddings": False, "d_head": 6},
    "t5gemma-separate": ROTARY | {"activation": "geglu_tanh", **SEPARATE},
}
IN_CTRANSLATE2_ALONE = {
    "model.positions=rotary": {"positions": "rotary"},
    "model.norm=sandwich": {"norm": "sandwich"},
    "model.activation=swiglu": {"activation": "swiglu"},
    "model.norm_type=rms": {"norm": "post", "norm_type": "rms"},
    "model.positions=learned": {"norm": "post", "positions": "learned"},
    "model.bias=True": RELATIVE | {"bias": True},
    "model.d_head=6": {"d_head": 6},
    "data.vocabulary=separate": SEPARATE,
}


@pytest.fixture(scope="module")
def sides(pairs):
    odd = [("Ünknown  § signs </s> and ▁", "十 <unk>，ten"), ("<2zh> one two " * 8, "一二" * 12)]
    return [[text.strip() for text in side] for side in zip(*pairs[:12], *odd, strict=True)]


@pytest.fixture(scope="module")
def translator_with(pairs):
    texts = zip(*pairs[:500], strict=True)
    source, target = (train_bpe(lines, size, ["<2zh>"]) for lines, size in zip(texts, (340, 360), strict=True))

    def make(source_vocab=False, **options):
        model = random_model(len(target), source_vocab=len(source) if source_vocab else None, max_length=128, **options)
        vocabulary = Vocabulary((source, target) if source_vocab else (target,))
        return Translator(TrainedModel(TranslationTask(model.config), model.eval(), vocabulary, LengthStats(128, 0)))

    return make


def export(translator, *arguments, **options):
    return exporting.export(translator.trained, *arguments, **options)


def ctranslate2_scores(folder, sources, targets):
    """From the files in the folder alone."""
    vocabulary = Vocabulary.load(folder)
    pieces = (
        side._processor.encode(text, out_type=str)
        for side, text in ((vocabulary.source, sources), (vocabulary.target, targets))
    )
    return [sum(each.log_probs) for each in ctranslate2.Translator(str(folder)).score_batch(*pieces)]


def run_the_card(folder, lines):
    names = {"folder": str(folder), "lines": lines}
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], names)
    return names


@pytest.mark.parametrize("options", IN_BOTH.values(), ids=IN_BOTH)
def test_transformers_gives_the_same_ids_and_log_probabilities(translator_with, sides, tmp_path, options):
    ours = translator_with(**options)
    export(ours, tmp_path, "hf")
    found = open_stock(tmp_path)[0](sides[0], text_target=sides[1])
    for key, side, texts in zip(("input_ids", "labels"), ("source", "target"), sides, strict=True):
        assert [[each + ours.model.first_class for each in ids] for ids in found[key]] == getattr(
            ours.vocabulary, side
        ).encode(texts)
    assert stock_scores(tmp_path, *sides) == pytest.approx(ours.score(*sides), rel=1e-5)
    if options.get("positions") != "learned":
        assert seqloom.load(tmp_path).score(*sides) == pytest.approx(ours.score(*sides), rel=1e-5)


@pytest.mark.parametrize("options", (IN_BOTH | IN_CTRANSLATE2_ALONE).values(), ids=IN_BOTH | IN_CTRANSLATE2_ALONE)
def test_ctranslate2_gives_the_same_log_probabilities_and_greedy_ids(translator_with, sides, tmp_path, options):
    ours = translator_with(**options)
    export(ours, tmp_path, "ctranslate2")
    assert ctranslate2_scores(tmp_path, *sides) == pytest.approx(ours.score(*sides), rel=1e-5)
    source, target = ours.vocabulary.source, ours.vocabulary.target
    [ids] = source.encode(sides[0][:1])
    [[best]] = generate(ours.trained, [ids], [(0, 0)], seqloom.config.SearchConfig(beam=1))
    limits = {
        "max_decoding_length": len(best.ids),
        "suppress_sequences": [["<s>"], ["<unk>"], *[["<pad>"]] * ours.model.config.predict_pad],
    }
    [theirs] = ctranslate2.Translator(str(tmp_path)).translate_batch(
        [source.tokens_of(ids[:-1])], beam_size=1, **limits
    )
    assert theirs.hypotheses[0] == target.tokens_of(best.ids)


@pytest.mark.parametrize(("option", "options"), IN_CTRANSLATE2_ALONE.items())
def test_what_no_stock_class_holds_is_refused_by_name(translator_with, tmp_path, option, options):
    with pytest.raises(SeqloomError, match=r"model\.(positions|norm)=" if option.endswith("learned") else option):
        export(translator_with(**options), tmp_path / "out", "hf")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("save", [save_marian, save_t5])
def test_a_pretrained_model_comes_out_as_it_went_in(pairs, tmp_path, save):
    origin, sides = save(tmp_path / "origin", pairs[:300]), [list(side) for side in zip(*pairs[:9], strict=True)]
    expected = pytest.approx(stock_scores(origin, *sides), rel=1e-5)
    for form, scores in (("hf", stock_scores), ("ctranslate2", ctranslate2_scores)):
        seqloom.export(origin, tmp_path / form, form)
        assert scores(tmp_path / form, *sides) == expected
    lines, tokenizer = (
        [">>zh<< nine dogs" if save is save_marian else "nine dogs"],
        seqloom.load(origin).vocabulary.source,
    )
    assert run_the_card(tmp_path / "ctranslate2", lines)["tokens"] == [
        tokenizer.tokens_of(*tokenizer.encode(lines, False))
    ]


@pytest.mark.processes
@pytest.mark.parametrize(
    "options",
    [["hf"], *(["ctranslate2", f"--quantization={each}"] for each in ("float32", "float16", "int8"))],
    ids=str,
)
def test_the_cards_code_translates_as_we_do(trained, pairs, tmp_path, options):
    result = cli("export", trained, tmp_path / "out", "--format", *options)
    assert (result.returncode, result.stdout) == (0, f"{tmp_path / 'out'}\n"), result.stderr
    lines = [source for source, _ in pairs[:40]]
    same = sum(
        map(str.__eq__, run_the_card(tmp_path / "out", lines)["translations"], seqloom.load(trained).translate(lines))
    )
    assert same >= (34 if "--quantization=int8" in options else 38)  # int8 changes about one translation in seven
    assert str(trained) not in (tmp_path / "out/README.md").read_text()


def test_int8_weights_leave_room_for_any_cpus_sums(translator_with, tmp_path, monkeypatch):
    ours, saved = translator_with(), {}
    monkeypatch.setattr(ctranslate2.specs.TransformerSpec, "save", lambda spec, _: saved.update(spec.variables()))
    to_ctranslate2.write(ours, tmp_path, "int8")
    tables = {name: each.numpy() for name, each in saved.items() if f"{name}_scale" in saved}
    assert len(tables) > 10 and all(abs(table).max() == 64 for table in tables.values())
    name = "encoder/layer_0/ffn/linear_1/weight"
    steps = (
        ours.model.encoder.layers[0].feed_forward.down.weight.numpy(force=True)
        * saved[f"{name}_scale"].numpy()[:, None]
    )
    assert abs(steps - tables[name]).max() <= 0.5


def test_an_export_that_computes_otherwise_is_not_handed_over(translator_with, tmp_path, monkeypatch):
    monkeypatch.setitem(to_ctranslate2._ACTIVATIONS, "relu", "GELU")
    with pytest.raises(SeqloomError, match="differs from seqloom"):
        export(translator_with(), tmp_path / "out", "ctranslate2")
    marked = translator_with()
    marked.trained = replace(marked.trained, vocabulary=Vocabulary(marked.vocabulary.tokenizers, (">>zh<<",)))
    with pytest.raises(SeqloomError, match="tokenizer would cut"):
        export(marked, tmp_path / "out", "hf")
    assert not any(tmp_path.iterdir())


def test_a_folder_in_use_is_overwritten_only_when_asked(translator_with, trained, sides, tmp_path):
    export(translator_with(), out := tmp_path / "out", "ctranslate2")
    (out / "notes.txt").write_text("mine")
    before, other = snapshot(out), translator_with(**SEPARATE)
    with pytest.raises(SeqloomError, match="not empty"):
        export(other, out, "ctranslate2")
    assert snapshot(out) == before
    export(other, out, "ctranslate2", force=True)
    assert ctranslate2_scores(out, *sides) == pytest.approx(other.score(*sides), rel=1e-5)
    assert (out / "notes.txt").read_text() == "mine"
    run = shutil.copytree(trained, tmp_path / "run")
    for own in (run, run / "model"):
        with pytest.raises(SeqloomError, match="holds a seqloom run or model"):
            seqloom.export(trained, own, "hf", force=True)
    torch.testing.assert_close(*(seqloom.load(each).model.state_dict() for each in (run, trained)))


def test_force_spares_the_source_the_other_format_and_the_users_files(trained, tmp_path):
    seqloom.export(trained, hf := tmp_path / "hf", "hf")
    before = snapshot(hf)
    for model, form, message in [
        (hf, "ctranslate2", "is the model that is being exported"),
        (hf, "hf", "is the model that is being exported"),
        (trained, "ctranslate2", "holds a model for transformers"),
    ]:
        with pytest.raises(SeqloomError, match=message):
            seqloom.export(model, hf, form, force=True)
    assert snapshot(hf) == before

    (mine := tmp_path / "mine").mkdir()
    for name in ("my-tokenizer.model", "my_vocabulary.json", "README.md"):
        (mine / name).write_text("mine")
    with pytest.raises(SeqloomError, match=r"README\.md is not from an export"):
        seqloom.export(trained, mine, "ctranslate2", force=True)
    (mine / "README.md").unlink()
    before = snapshot(mine)
    seqloom.export(trained, mine, "ctranslate2", force=True)
    assert before.items() < snapshot(mine).items()
