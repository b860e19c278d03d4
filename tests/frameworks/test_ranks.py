"""Two real ranks on gloo over loopback, started by torchrun and by Lightning."""

import json
import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from loader_kit import eventually, is_running
from torch.utils.data import DistributedSampler

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).with_name("ranks")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def launch(*words, **variables):
    paths = [str(SCRIPTS.parents[1] / "kit"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables["PYTHONPATH"] = os.pathsep.join(paths)
    variables["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    with subprocess.Popen([sys.executable, *words], env=environment, **pipes) as process:
        try:
            out, errors = process.communicate(timeout=280)
        except subprocess.TimeoutExpired:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
            raise
    return process.returncode, out, errors


def torchrun(*words):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return launch("-m", "torch.distributed.run", "--nproc-per-node=2", *address, *words)


def results_in(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def assert_sharded(first, second, length):
    assert first[0] != first[1]
    for epoch in range(2):
        assert sorted(first[epoch] + second[epoch]) == list(range(length))


@pytest.mark.timeout(300)
def test_torchrun_gives_disjoint_shards_and_each_rank_reports(tmp_path):
    task = "accelerate" if find_spec("accelerate") else "sampler"
    script = SCRIPTS / "plain_ranks.py"
    status, out, errors = torchrun("-m", "fastloader", "run", "--json", script, tmp_path, task)
    assert status == 0, errors
    ranks = results_in(tmp_path)
    for way in {"sampler", task}:
        assert_sharded(ranks[0][way]["epochs"], ranks[1][way]["epochs"], 24)
        assert [len(rank[way]["pids"]) for rank in ranks] == [2, 2]
    sampler = DistributedSampler(range(24), num_replicas=2, rank=1)
    sampler.set_epoch(1)
    assert ranks[1]["sampler"]["epochs"][1] == list(sampler)
    reports = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
    batches = {report["rank"]: report["loaders"][0]["stats"]["batches"] for report in reports}
    assert batches == {0: 13, 1: 13}


@pytest.mark.timeout(300)
def test_the_death_of_a_rank_leaves_no_worker(tmp_path):
    status, _, errors = torchrun(
        "-m", "fastloader", "run", SCRIPTS / "plain_ranks.py", tmp_path, "die"
    )
    assert status != 0 and "SIGKILL" in errors
    pids = [pid for rank in results_in(tmp_path) for pid in rank["sampler"]["pids"]]
    assert len(pids) == 4
    assert eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.timeout(300)
@pytest.mark.needs("lightning")
def test_lightning_ddp_trains_and_resumes_on_every_rank(tmp_path):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    script = SCRIPTS / "lightning_ranks.py"
    status, _, errors = launch("-m", "fastloader", "run", script, tmp_path, **address)
    assert status == 0, errors
    shards = [
        [[index for at, indices in seen if at == epoch for index in indices] for epoch in range(2)]
        for seen in results_in(tmp_path)
    ]
    assert_sharded(*shards, 12)
    assert "fastloader (rank 1)" in errors
