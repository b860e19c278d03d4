"""ultralytics' own training, with and without `patch()`."""

import json
import os

import pytest
from loader_kit import run_script

pytestmark = pytest.mark.imports("ultralytics")

TRAIN = """
    import hashlib, json, os, pathlib
    import numpy as np, psutil, yaml
    from PIL import Image
    import fastloader
    if os.environ["PATCHED"] == "1":
        fastloader.patch()
    from ultralytics import YOLO, settings
    from ultralytics.models.yolo.detect import DetectionTrainer

    settings.update(sync=False)
    dice, root = np.random.default_rng(0), pathlib.Path("data").absolute()
    for split in ("train", "val"):
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True)
        for number in range(24):
            pixels = dice.integers(0, 255, (64, 80, 3), np.uint8)
            Image.fromarray(pixels).save(root / f"images/{split}/{number}.jpg")
            (root / f"labels/{split}/{number}.txt").write_text(f"{number % 2} 0.5 0.5 0.6 0.6")
    data = {"path": str(root), "train": "images/train", "val": "images/val", "names": ["a", "b"]}
    layers = [[-1, 1, "Conv", [16, 3, 2]]] * 3
    model = {"nc": 2, "backbone": layers, "head": [[[2], 1, "Detect", ["nc"]]]}
    pathlib.Path("data.yaml").write_text(yaml.safe_dump(data))
    pathlib.Path("tiny.yaml").write_text(json.dumps(model))
    batches, most = [], []

    def digest(*tensors):
        return hashlib.sha1(b"".join(it.numpy().tobytes() for it in tensors)).hexdigest()

    def processes():
        return len(psutil.Process().children(recursive=True))

    class Trainer(DetectionTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.args.workers = 2  # It has just set that to 0, as it does not for a GPU.

        def preprocess_batch(self, batch):
            batches.append(digest(batch["img"], batch["bboxes"], batch["cls"]))
            most.append(processes())
            return super().preprocess_batch(batch)

    yolo = YOLO("tiny.yaml", task="detect")
    yolo.train(
        Trainer, data="data.yaml", epochs=3, close_mosaic=1, batch=4, nbs=4, imgsz=64, device="cpu",
        amp=False, plots=False, pretrained=False, project=os.getcwd(), verbose=False,
    )
    trainer = yolo.trainer
    loaders = trainer.train_loader, trainer.test_loader
    print("\\n" + json.dumps({
        "batches": batches,
        "weights": digest(*trainer.model.state_dict().values()),
        "most": max(most),
        "left": processes(),
        "lanes": [it.stats().lane for it in loaders if hasattr(it, "stats")],
    }))
"""


def test_it_trains_to_the_same_weights_and_leaves_no_process(tmp_path):
    def train(is_patched):
        (folder := tmp_path / str(is_patched)).mkdir()
        settings = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(folder)}
        environment = {**os.environ, **settings, "PATCHED": str(int(is_patched))}
        return json.loads(run_script(folder, TRAIN, env=environment).splitlines()[-1])

    theirs, ours = train(False), train(True)
    assert len(set(theirs["batches"])) == 18 and theirs["most"] >= 2
    assert (ours["batches"], ours["weights"]) == (theirs["batches"], theirs["weights"])
    assert ours["lanes"] == ["process", "process"] and ours["left"] == theirs["left"] == 0
