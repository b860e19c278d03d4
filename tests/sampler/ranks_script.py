"""One rank of a job: `ranks_script.py FRAMEWORK FOLDER`. Writes the rows that it saw to FOLDER."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

import fastloader

FOLDER = Path(sys.argv[2])
RANK = os.environ["RANK"]


def make_loader(loader_type=fastloader.DataLoader, **options):
    dataset = fastloader.ArrayDataset(fastloader.open(FOLDER / "rows.h5", "x"))
    sampler = fastloader.ChunkShuffleSampler(dataset, buffer_chunks=3)
    return loader_type(dataset, batch_size=8, sampler=sampler, **options)


def under_lightning():
    import lightning

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
            self.seen = {}

        def training_step(self, batch, number):
            self.seen.setdefault(self.current_epoch, []).extend(batch[0].tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(checkpoint=None, **options):
        model = Recorder()
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=2,
            logger=False,
            enable_progress_bar=False,
            **options,
        )
        trainer.fit(model, make_loader(num_workers=1), ckpt_path=checkpoint)
        return model.seen

    # The first loader is made before there is a process group.
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        FOLDER, "{step}", every_n_train_steps=18, save_top_k=-1
    )
    whole = fit(callbacks=[saving])
    return {"whole": whole, "resumed": fit(FOLDER / "step=18.ckpt", enable_checkpointing=False)}


def under_accelerate():
    import accelerate.data_loader
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader as imported_early

    accelerator = Accelerator(cpu=True)
    results = {}
    for name in ("fastloader", "torch", "split"):
        accelerator.dataloader_config.split_batches = name == "split"
        loader_type = torch.utils.data.DataLoader if name == "torch" else fastloader.DataLoader
        loader = accelerator.prepare(make_loader(loader_type))
        results[name] = {e: [i for (rows,) in loader for i in rows.tolist()] for e in range(2)}
        assert loader.total_batch_size == (8 if name == "split" else 16)
    direct = accelerate.data_loader.prepare_data_loader(make_loader(), None, 2, int(RANK))
    results["direct"] = {e: [i for (rows,) in direct for i in rows.tolist()] for e in range(2)}
    with pytest.raises(RuntimeError, match="a second time"):
        list(imported_early(make_loader()))
    return results


if __name__ == "__main__":
    seen = {"lightning": under_lightning, "accelerate": under_accelerate}[sys.argv[1]]()
    (FOLDER / f"rank{RANK}.json").write_text(json.dumps(seen))
