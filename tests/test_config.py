import re
from pathlib import Path

import pytest
from support import ROOT, TRANSLATION_PRESETS

from seqloom import SeqloomError
from seqloom.config import RunConfig, dump_config, load_config, peer_names
from seqloom.config.reference import reference


def from_text(tmp_path, text, *overrides):
    path = tmp_path / "run.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(path, overrides)


def test_a_file_lies_over_its_preset_and_under_the_overrides(tmp_path):
    config = from_text(tmp_path, "preset: base\ntrain: {steps: 7, warmup: 3}", "train.steps=1e3")
    assert (config.model.d_model, config.train.warmup, config.train.steps) == (512, 3, 1000)
    assert config.out == Path("runs/run").absolute()


@pytest.mark.parametrize("text", ["no", "007", "1e-4", "12:30", "2027-01-02", "true"])
def test_text_that_yaml_would_convert_stays_text(tmp_path, text):
    assert from_text(tmp_path, f"wandb: \n  project: {text}").wandb.project == text


@pytest.mark.parametrize("text", ["no", "a: b #c", "x=y", "$HOME 'q'", "[1].en", "数据"])
def test_an_override_is_taken_as_typed(text):
    assert load_config("tiny", [f"wandb.name={text}"]).wandb.name == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    config = from_text(tmp_path, "train:\r\n  lr: 1e-4\r\nmodel:\r\nhardware: {compile: false}".encode(encoding))
    assert (config.train.lr, config.hardware.compile) == (1e-4, False)


def test_the_later_form_of_the_rate_holds():
    assert load_config("base", ["train.lr=1e-3"]).train.lr_factor is None
    assert load_config("small", ["train.lr_factor=2"]).train.lr is None


@pytest.mark.parametrize(
    "overrides", [["data.train.source=a", "data.train.target=b"], ["data.train={source: a, target: b}"]]
)
def test_setting_the_corpus_replaces_a_presets(overrides):
    data = load_config("demo", overrides).data
    assert (data.train.source.name, data.train.target.name, data.valid) == ("a", "b", None)


def test_an_override_reaches_one_corpus_of_a_list_or_replaces_them_all(tmp_path):
    text = "data: {train: [{source: a, target: b}, {name: web, path: c, source: 0, target: de}]}"
    config = from_text(tmp_path, text, "data.train.1.weight=3", "data.train.web.prefix=<web>")
    assert [(each.weight, each.prefix) for each in config.data.train] == [(3, ""), (None, "<web>")]
    assert from_text(tmp_path, dump_config(config)) == config
    assert from_text(tmp_path, text, "data.train.source=x", "data.train.target=y").data.train.source.name == "x"


@pytest.mark.parametrize("preset", TRANSLATION_PRESETS)
def test_a_dumped_config_loads_back(tmp_path, preset):
    config = load_config(preset, ["wandb.name='null'", "train.from=x"])
    assert from_text(tmp_path, dump_config(config)) == config == load_config(config)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "train.step: unknown key; did you mean train.steps?"),
        ("modle.heads=2", "modle: unknown key; did you mean model?"),
        ("lr=1", "lr: unknown key; did you mean train.lr?"),
        ("data.train.sorce=a", "did you mean data.train.source?"),
        ("model.heads=5", "model: heads (5) must divide d_model (64)"),
        ("data.train.source=a", "data.train.target: is missing"),
        ("data.train=a.txt", "data.train.source: is missing"),
        ("train.steps=1.5", "train.steps: should be a valid integer"),
        ("train.steps=0", "train.steps: should be greater than 0"),
        ("train.lr=nan", "train.lr: should be a finite number"),
        ("hardware.micro_tokens=lots", "hardware.micro_tokens: should be a valid number"),
        ("model.norm=mid", "model.norm: should be 'pre', 'post' or 'sandwich', not 'mid'"),
        ("train={lr: 1, lr_factor: 1}", "set exactly one of lr and lr_factor"),
        ("data.train={path: a, source: 0, target: 0}", "source and target are the same column"),
        ("data.train={source: a, target: b, header: true}", "data.train.header: unknown key for this kind of corpus"),
        ("data.train=[{source: a, target: b}, {source: a, target: b, wieght: 2}]", "data.train.2.wieght: unknown key"),
        ("data.train=[{source: a, target: b, weight: 0}]", "data.train.1.weight: should be greater than 0"),
        ("data.train={source: a, target: b, encoding: ansi}", "'ansi' is not an encoding"),
        ("data.valid=[{source: a, target: b, name: x}, {source: c, target: d, name: x}]", "two corpora are named x"),
        ("data={stream: true, deduplicate: true}", "deduplicate needs the whole corpus"),
        ("data={stream: true, temperature: 5}", "give each a weight"),
        ("data.symbols=[</s>]", "'</s>' cannot be reserved"),
        ("train.steps", "not of the form key=value"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(SeqloomError, match=re.escape(message)):
        load_config("tiny", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 1}\nseed: 2\ntrain: {lr: 1}", "run.yaml, line 3: 'train' is set twice"),
        ("train:\n\tsteps: 1", "run.yaml, line 2"),
        ("- a", "must hold `key: value` lines"),
        ("out: café".encode("latin-1"), "not UTF-8"),
        ("seed: !!python/object/apply:os.getpid []", "run.yaml, line 1"),
        ("preset: huge", "huge is neither a file nor a preset"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(SeqloomError, match=re.escape(message)):
        from_text(tmp_path, text)


def test_the_page_of_settings_is_current_and_whole():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert page == reference(), "run `make docs`"
    assert [key for key in RunConfig().flat() if f"| `{key}` |" not in page] == []


@pytest.mark.parametrize(
    ("override", "answer"),
    [
        ("train.learning_rate=1", r"did you mean train\.lr\?"),
        ("train.early_stopping=3", r"did you mean train\.patience\?"),
        ("gradient_accumulation_steps=4", r"gradient accumulation is automatic: set train\.batch_tokens"),
        ("training.valid_steps=4", r"training\.valid_steps: unknown key; did you mean train\.eval_every\?"),
        ("model.dim-emb=512", r"did you mean model\.d_model\?"),
    ],
)
def test_a_peers_name_for_a_setting_is_answered_with_ours(override, answer):
    with pytest.raises(SeqloomError, match=answer):
        load_config("tiny", [override])


def test_every_peer_name_leads_to_a_key_that_exists():
    keys = load_config("tiny", ["data.train.source=a", "data.train.target=b"]).flat()
    assert all(key in keys for key in peer_names._NAMES_BY_KEY)


def test_a_derived_config_is_validated():
    with pytest.raises(ValueError, match="must divide d_model"):
        load_config("tiny").with_settings("model", heads=7)
