"""JPEGs like ImageNet's, as a folder, as shards and as CIFAR's files."""

import pickle

import numpy as np
import pytest
from harness import generated, warm
from ordinary.photos import cut, jpeg, photographs

IMAGES, SMALL_IMAGES, MEAN_BYTES = 1536, 50_000, 110_000


def image_folder():
    """About 500x375, a quarter upright, half with colour at full resolution."""

    def write(root):
        generator, sources = np.random.default_rng(0), photographs()
        for number in range(IMAGES):
            size = (500, int(generator.integers(333, 418)))[:: -1 if number % 8 < 2 else 1]
            image = cut(sources[number % len(sources)], size, generator)
            (folder := root / f"class{number % 12:02}").mkdir(parents=True, exist_ok=True)
            file = jpeg(image, number % 2 * 2, generator.uniform(0.8, 1.2) * MEAN_BYTES)
            (folder / f"{number:05}.JPEG").write_bytes(file)

    root = generated("photographs", write)
    warm(root.glob("*/*"))
    return root


def tar_shards():
    webdataset = pytest.importorskip("webdataset")

    def write(folder):
        folder.mkdir(exist_ok=True)
        with webdataset.ShardWriter(f"{folder}/%02d.tar", maxcount=192, verbose=0) as writer:
            for path in sorted(image_folder().glob("*/*"), key=lambda path: path.name):
                label = int(path.parent.name[-2:])
                writer.write({"__key__": path.stem, "jpg": path.read_bytes(), "cls": label})

    paths = sorted(generated("photograph-shards", write).glob("*.tar"))
    warm(paths)
    return [str(path) for path in paths]


def cifar_folder(kind):
    """Files of the original layout, which only their checksums tell from CIFAR-10's."""

    def write(root):
        generator, sources = np.random.default_rng(0), [*map(np.asarray, photographs())]
        (folder := root / kind.base_folder).mkdir(parents=True, exist_ok=True)
        count = SMALL_IMAGES // len(kind.train_list)
        for name, _ in kind.train_list:
            corners = generator.integers(0, 170, (count, 2))
            cuts = [sources[y % len(sources)][y : y + 128 : 4, x : x + 128 : 4] for y, x in corners]
            pixels = np.stack(cuts).transpose(0, 3, 1, 2).reshape(count, -1)
            labels = generator.integers(0, 10, count).tolist()
            (folder / name).write_bytes(pickle.dumps({"data": pixels, "labels": labels}))
        (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("0123456789")}))

    return generated("small-photographs", write)
