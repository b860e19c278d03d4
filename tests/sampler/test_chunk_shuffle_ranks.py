"""Two real ranks, on gloo over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from requirements import require

SIZE, CHUNK = 207, 9


def run_two_ranks(framework, folder):
    require(framework)
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("x", data=np.arange(SIZE), chunks=(CHUNK,), compression=1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    common = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, Path(__file__).with_name("ranks_script.py"), framework, folder]
    ranks = [subprocess.Popen(command, env=common | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        assert [rank.wait(150) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in "01"]


def assert_sharded_once(first, second, *, by_chunk=True):
    for epoch in "01":
        assert len(first[epoch]) == len(second[epoch]) == (SIZE + 1) // 2
        assert set(first[epoch] + second[epoch]) == set(range(SIZE))
        shared = {i // CHUNK for i in first[epoch]} & {i // CHUNK for i in second[epoch]}
        assert len(shared) <= 1 or not by_chunk
    # Where it divides the batches itself, older accelerate does not pass set_epoch on.
    assert first["0"] != first["1"] or not by_chunk


@pytest.mark.slow
def test_lightning_ddp_does_not_shard_it_again_and_resumes_it(tmp_path):
    ranks = run_two_ranks("lightning", tmp_path)
    assert_sharded_once(*(rank["whole"] for rank in ranks))
    for rank in ranks:
        assert rank["resumed"] == {"1": rank["whole"]["1"][5 * 8 :]}


@pytest.mark.slow
def test_accelerate_does_not_shard_it_again(tmp_path):
    ranks = run_two_ranks("accelerate", tmp_path)
    for name in ("fastloader", "torch", "split", "direct"):
        assert_sharded_once(*(rank[name] for rank in ranks), by_chunk=name != "split")
