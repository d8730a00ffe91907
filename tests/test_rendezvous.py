"""Ranks on two hosts whose names resolve to loopback, as on Debian and Ubuntu. The hosts are network namespaces."""

import os
import shlex
import shutil
import subprocess
import sys
from uuid import uuid4

import pytest
from support import SEQLOOM, cli, metrics, torchrun, train_arguments

pytestmark = pytest.mark.processes

needs_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")
JOIN = """
from datetime import timedelta
from seqloom.config import HardwareConfig
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.distributed import rendezvous
rendezvous._CONNECTING = timedelta(seconds=3)
"""


@pytest.fixture
def hosts(tmp_path):
    """Runs a command on both hosts, and gives each one's exit status and output."""
    names = [f"seqloom-{uuid4().hex[:8]}" for _ in range(2)]
    setup = [f"netns add {name}" for name in names]
    setup.append(f"link add link0 netns {names[0]} type veth peer name link1 netns {names[1]}")
    for rank, name in enumerate(names):
        setup += [f"-n {name} addr add 10.77.0.{rank + 1}/24 dev link{rank}"]
        setup += [f"-n {name} link set {interface} up" for interface in ("lo", f"link{rank}")]
        (tmp_path / f"hosts{rank}").write_text(f"127.0.1.1 node{rank}\n10.77.0.{2 - rank} node{1 - rank}\n")

    def run(*command, **more):
        processes = []
        for rank, name in enumerate(names):
            script = (
                f"hostname node{rank} && mount --bind {tmp_path}/hosts{rank} /etc/hosts && exec {shlex.join(command)}"
            )
            variables = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
            variables |= {"MASTER_ADDR": "node0", "MASTER_PORT": "29500", "OMP_NUM_THREADS": "1", **more}
            inside = ["ip", "netns", "exec", name, "unshare", "--uts", "--mount", "sh", "-c", script]
            processes.append(subprocess.Popen(inside, env=os.environ | variables, stderr=subprocess.PIPE, text=True))
        try:
            return [(process.communicate(timeout=180)[1], process.returncode) for process in processes]
        finally:
            for process in processes:
                process.kill()

    try:
        for line in setup:
            subprocess.run(["ip", *line.split()], check=True)
        yield run
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@needs_root
def test_ranks_and_their_trial_find_the_interface_that_joins_them(hosts, tmp_path, corpus, trial_cache):
    arguments = train_arguments(tmp_path / "run", *corpus, "train.steps=2", "hardware.trial=true")
    results = hosts(*SEQLOOM, "train", *arguments)
    assert [status for _, status in results] == [0, 0], results
    assert metrics(tmp_path / "run")[-1]["run/ranks"] == 2


@needs_root
def test_a_side_channel_that_cannot_connect_fails_soon_and_names_the_remedy(hosts):
    """As under NCCL, the main group is up, and only the side channel is on the wrong interface."""
    program = (
        JOIN
        + "import os; Ranks(HardwareConfig()); os.environ['GLOO_SOCKET_IFNAME'] = 'lo'; rendezvous.new_gloo_group()"
    )
    for log, status in hosts(sys.executable, "-c", program):
        assert status == 1 and "cannot reach each other over gloo: set GLOO_SOCKET_IFNAME" in log, log


def test_once_connected_the_side_channel_outwaits_the_time_out_for_connecting(tmp_path):
    program = (
        JOIN + "import time; ranks = Ranks(HardwareConfig()); ranks.on_main(lambda: time.sleep(5)); ranks.gather(0)"
    )
    (tmp_path / "rank.py").write_text(program)
    result = cli(command=torchrun(2, tmp_path / "rank.py"))
    assert result.returncode == 0, result.stderr
