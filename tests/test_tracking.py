"""The real W&B client, offline or against a closed port on loopback."""

import json
import os
import struct

import pytest
from support import cli, free_port, metrics, train, train_arguments
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


def records(path):
    """A .wandb file is a LevelDB log: blocks of fragments, each with a checksum, a length and a type."""
    data, place, whole = path.read_bytes(), HEADER, b""
    while place + HEADER <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, place)
        whole += data[place + HEADER : place + HEADER + length]
        place += HEADER + length
        place += -place % BLOCK if -place % BLOCK < HEADER else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def logged(out):
    found = [record for path in sorted(out.glob("wandb/offline-run-*/*.wandb")) for record in records(path)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in found
        if record.HasField("history")
    ]
    rows = [{key: value for key, value in row.items() if not key.startswith("_")} for row in rows]
    return {record.run.run_id for record in found if record.HasField("run")}, rows


def train_with(tmp_path, *overrides, **variables):
    (home := tmp_path / "home").mkdir(exist_ok=True)
    environment = os.environ | {"HOME": str(home), "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"} | variables
    return cli("train", *train_arguments(tmp_path / "run", "train.steps=2", *overrides), env=environment)


def test_by_default_scalars_stay_under_the_run_folder_as_one_run(tmp_path, corpus):
    for steps in (2, 4):
        result = train_with(tmp_path, *corpus, "wandb.mode=auto", f"train.steps={steps}", WANDB_API_KEY="k" * 40)
        assert "W&B is offline. To upload: wandb sync" in result.stderr and "online" not in result.stderr
    ids, rows = logged(tmp_path / "run")
    assert len(ids) == 1 and rows == metrics(tmp_path / "run") and len(rows) == 4
    assert not [path for path in (tmp_path / "home").rglob("*") if path.is_file()]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"k" * 40 in path.read_bytes()]


def test_two_runs_in_one_process_keep_their_own_files(tmp_path, corpus):
    for name in ("one", "other"):
        out = train(tmp_path / name, *corpus, "train.steps=2", "wandb.mode=offline")
        assert logged(out)[1] == metrics(out)


@pytest.mark.parametrize(
    "variables", [{}, pytest.param({"WANDB_API_KEY": "k" * 40}, marks=pytest.mark.slow)], ids=["no key", "no server"]
)
def test_when_w_and_b_is_out_of_reach_online_stops_and_auto_goes_offline(tmp_path, corpus, variables):
    refused = train_with(tmp_path, *corpus, "wandb.mode=online", **variables)
    assert refused.returncode == 1 and "error: W&B cannot go online" in refused.stderr
    carried_on = train_with(tmp_path, *corpus, "wandb.mode=auto", "wandb.project=p", **variables)
    assert carried_on.returncode == 0 and "W&B cannot go online" in carried_on.stderr
    assert logged(tmp_path / "run")[1] == metrics(tmp_path / "run")
