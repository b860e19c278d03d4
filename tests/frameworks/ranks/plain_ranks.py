"""Under torchrun and `fastloader run`. Rank 1 then kills itself in mid-epoch, if told to."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch.distributed
from loader_kit import own_pid
from torch.utils.data import DataLoader, DistributedSampler


class Numbers:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index, own_pid(index)


def epochs(loader, set_epoch):
    found, pids = [], set()
    for epoch in range(2):
        set_epoch(epoch)
        batches = list(loader)
        found.append([index for indices, _ in batches for index in indices.tolist()])
        pids.update(pid for _, readers in batches for pid in readers.tolist())
    return {"epochs": found, "pids": sorted(pids)}


if __name__ == "__main__":
    folder, task = Path(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group("gloo")
    rank, sampler = torch.distributed.get_rank(), DistributedSampler(Numbers())
    loader = DataLoader(Numbers(), 2, sampler=sampler, num_workers=2)
    results = {"sampler": epochs(loader, sampler.set_epoch)}
    if task == "accelerate":
        from accelerate import Accelerator

        torch.manual_seed(rank)
        prepared = Accelerator(cpu=True).prepare(DataLoader(Numbers(), 2, True, num_workers=2))
        results["accelerate"] = epochs(prepared, prepared.set_epoch)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    batches = iter(loader)
    next(batches)
    torch.distributed.barrier()
    if task == "die":
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(100)  # torchrun ends this rank.
    torch.distributed.destroy_process_group()
