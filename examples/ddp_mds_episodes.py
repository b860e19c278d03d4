"""Random windows of episodes in many MDS streams, on one rank or several. Only the window is read.

python examples/ddp_mds_episodes.py [FOLDER]    # of MDS folders with "frames" and "action"
torchrun --nproc-per-node 2 examples/ddp_mds_episodes.py [FOLDER]
"""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import fastloader


def main(folder):
    episodes = fastloader.RecordDataset(
        folder,
        columns=["frames", "action"],
        random_window=4,
        transform={"frames": fastloader.Convert(scale=1 / 255)},
        cache=fastloader.Cache("256MiB"),  # One budget for all the streams.
    )
    sampler = fastloader.ChunkShuffleSampler(episodes)  # It gives each rank its share.
    loader = fastloader.DataLoader(episodes, batch_size=4, sampler=sampler, num_workers=2)

    first = episodes[0]
    model = torch.nn.Linear(first["frames"].shape[-1], first["action"].shape[-1])
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in loader:
            colours = batch["frames"].mean(dim=(2, 3))
            loss = torch.nn.functional.mse_loss(model(colours), batch["action"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"rank {sampler.rank}, epoch {epoch}: {len(loader)} batches, loss {loss:.3f}")
    print(loader.stats())


def make_streams(root):
    """What streaming.MDSWriter writes for the columns {"action": "pkl", "frames": "pkl"}."""
    for stream in range(10):
        random, samples = np.random.default_rng(stream), []
        for steps in random.integers(20, 60, 4):
            action = pickle.dumps(random.random((steps, 2), np.float32))
            frames = pickle.dumps(random.integers(0, 256, (steps, 32, 32, 3), np.uint8))
            samples.append(np.uint32([len(action), len(frames)]).tobytes() + action + frames)
        offsets = np.cumsum([4 * (len(samples) + 2), *map(len, samples)])
        shard = np.uint32([len(samples), *offsets]).tobytes() + b"".join(samples)
        entry = {
            "format": "mds",
            "version": 2,
            "column_names": ["action", "frames"],
            "column_encodings": ["pkl", "pkl"],
            "column_sizes": [None, None],
            "samples": len(samples),
            "raw_data": {"basename": "shard.00000.mds", "bytes": len(shard), "hashes": {}},
            "compression": None,
            "zip_data": None,
        }
        (folder := Path(root, f"stream{stream}")).mkdir()
        (folder / "shard.00000.mds").write_bytes(shard)
        (folder / "index.json").write_text(json.dumps({"version": 2, "shards": [entry]}))
    return root


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else make_streams(scratch))
    if dist.is_initialized():
        dist.destroy_process_group()
