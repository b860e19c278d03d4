"""The ImageNet recipes as other libraries do them, and the limit. None gives torchvision's bits.

Each function takes (path, label) pairs and whether it is training, and gives what to iterate.
"""

import ctypes.util
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import WORKERS, in_threads
from peers import Epochs

BATCH, CROP, RESIZE = 64, 224, 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Files(torch.utils.data.Dataset):
    def __init__(self, samples, load):
        self.samples, self.load = samples, load

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.load(path), label


def _in_workers(samples, load):
    options = {"shuffle": True, "num_workers": WORKERS, "persistent_workers": True}
    return torch.utils.data.DataLoader(Files(samples, load), BATCH, **options)


def on_tensors(samples, is_training):
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    steps = [v2.Resize(RESIZE), v2.CenterCrop(CROP)]
    steps = [v2.RandomResizedCrop(CROP), v2.RandomHorizontalFlip()] if is_training else steps
    recipe = v2.Compose(
        [*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, True)]
    )
    return _in_workers(samples, lambda path: recipe(decode_image(path, "RGB")))


def opencv(samples, is_training):
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    cv2, library = pytest.importorskip("cv2"), pytest.importorskip("albumentations")
    cv2.setNumThreads(0)
    steps = [library.SmallestMaxSize(RESIZE), library.CenterCrop(CROP, CROP)]
    if is_training:
        steps = [library.RandomResizedCrop((CROP, CROP)), library.HorizontalFlip()]
    recipe = library.Compose([*steps, library.Normalize(MEAN, STD), library.ToTensorV2()])
    return _in_workers(
        samples, lambda path: recipe(image=cv2.imread(path, cv2.IMREAD_COLOR_RGB))["image"]
    )


def dali(samples, is_training):
    library = pytest.importorskip("nvidia.dali")
    fn, (paths, labels) = library.fn, map(list, zip(*samples, strict=True))

    @library.pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None)
    def recipe():
        files, classes = fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=True)
        if is_training:
            ranges = {"random_area": [0.08, 1], "random_aspect_ratio": [3 / 4, 4 / 3]}
            images = fn.resize(fn.decoders.image_random_crop(files, **ranges), size=[CROP, CROP])
        else:
            images = fn.resize(fn.decoders.image(files), resize_shorter=RESIZE)
        scaled = {"mean": [255 * each for each in MEAN], "std": [255 * each for each in STD]}
        mirror = fn.random.coin_flip() if is_training else 0
        return fn.crop_mirror_normalize(images, crop=[CROP, CROP], mirror=mirror, **scaled), classes

    pipeline = recipe()
    # Its batches are left in its own buffers, which spares it the copy that its torch plugin makes.
    return Epochs(lambda: (pipeline.run() for _ in range(len(samples) // BATCH)))


def _ffmpeg_filters(is_training):
    if not is_training:
        scale = f"scale={RESIZE}:{RESIZE}:force_original_aspect_ratio=increase:flags=bilinear"
        return f"{scale},crop={CROP}:{CROP}"
    area, ratio = random.uniform(0.08, 1), math.exp(random.uniform(-0.2877, 0.2877))
    width, height = (
        f"'min({side},sqrt(iw*ih*{area * r}))'" for side, r in (("iw", ratio), ("ih", 1 / ratio))
    )
    crop = f"crop={width}:{height}:(iw-ow)*{random.random()}:(ih-oh)*{random.random()}"
    return f"{crop},scale={CROP}:{CROP}:flags=bilinear" + ",hflip" * random.getrandbits(1)


def spdl(samples, is_training):
    io, builder = (
        pytest.importorskip("spdl.io"),
        pytest.importorskip("spdl.pipeline").PipelineBuilder,
    )
    if not ctypes.util.find_library("avutil"):
        pytest.skip("needs FFmpeg's libraries")
    mean, std = (255 * torch.tensor(each)[:, None, None] for each in (MEAN, STD))
    torch.set_num_threads(1)

    def load(batch):
        frames = [
            io.decode_packets(
                io.demux_image(path), filter_desc=_ffmpeg_filters(is_training) + ",format=rgb24"
            )
            for path, _ in batch
        ]
        images = io.to_torch(io.convert_frames(frames)).permute(0, 3, 1, 2)
        images = images.to(torch.float32, memory_format=torch.contiguous_format)
        return images.sub_(mean).div_(std), torch.tensor([label for _, label in batch])

    def one_epoch():
        stages = builder().add_source(random.sample(samples, len(samples))).aggregate(BATCH)
        pipeline = (
            stages.pipe(load, concurrency=WORKERS).add_sink(WORKERS).build(num_threads=WORKERS)
        )
        with pipeline.auto_stop():
            yield from pipeline

    return Epochs(one_epoch)


PEERS = {
    "DALI on the CPU": dali,
    "SPDL": spdl,
    "cv2 and albumentations, persistent": opencv,
    "torchvision's decode_image and v2 on uint8, persistent": on_tensors,
}


def entropy_decoding(samples):
    """Pillow's libjpeg passes over all rows but the last of files that are in memory."""
    from PIL import Image

    library = ctypes.CDLL(Image.core.__file__)
    library.jpeg_std_error.restype = ctypes.c_void_p
    files = [(Path(path).read_bytes(), Image.open(path).height) for path, _ in samples]

    def work(numbers):
        errors, state = (np.zeros(128, np.uintp) for _ in range(2))
        at = ctypes.c_void_p(state.ctypes.data)
        state[0] = library.jpeg_std_error(ctypes.c_void_p(errors.ctypes.data))
        library.jpeg_CreateDecompress(at, 62, ctypes.c_size_t(632))
        for file, height in (files[number] for number in numbers):
            library.jpeg_mem_src(at, file, ctypes.c_ulong(len(file)))
            library.jpeg_read_header(at, 1)
            library.jpeg_start_decompress(at)
            assert library.jpeg_skip_scanlines(at, height - 1) == height - 1
            library.jpeg_abort_decompress(at)
        library.jpeg_destroy_decompress(at)

    return lambda: in_threads(work, len(files))
