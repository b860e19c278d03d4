"""JPEGs like ImageNet's, cut from the photographs that scikit-image and scikit-learn ship."""

import io
import pickle
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from harness import generated, warm
from PIL import Image

IMAGES, SMALL_IMAGES, MEAN_BYTES = 1536, 50_000, 110_000
PHOTOGRAPHS = {
    "skimage": [
        f"data/{name}"
        for name in (
            "astronaut.png",
            "chelsea.png",
            "coffee.png",
            "motorcycle_left.png",
            "rocket.jpg",
        )
    ],
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
}


def photographs():
    found = []
    for package, names in PHOTOGRAPHS.items():
        if (spec := find_spec(package)) is None:
            pytest.skip(f"needs {package}")
        found += [Image.open(Path(spec.origin).parent / name).convert("RGB") for name in names]
    return found


def _cut(photograph, size, generator):
    scale = min(photograph.width / size[0], photograph.height / size[1]) * generator.uniform(0.8, 1)
    extent = np.multiply(size, scale)
    corner = generator.random(2) * (photograph.size - extent)
    return photograph.resize(size, Image.LANCZOS, (*corner, *corner + extent))


def _jpeg(image, subsampling, wanted_bytes):
    """At the quality that comes nearest to that size."""
    files = []
    for quality in (85, 90, 93, 95, 96, 97, 98, 99, 100):
        image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
        files.append(file.getvalue())
    return min(files, key=lambda file: abs(len(file) - wanted_bytes))


def image_folder():
    """About 500x375, a quarter upright, half with colour at full resolution."""

    def write(root):
        generator, sources = np.random.default_rng(0), photographs()
        for number in range(IMAGES):
            size = (500, int(generator.integers(333, 418)))[:: -1 if number % 8 < 2 else 1]
            image = _cut(sources[number % len(sources)], size, generator)
            (folder := root / f"class{number % 12:02}").mkdir(parents=True, exist_ok=True)
            file = _jpeg(image, number % 2 * 2, generator.uniform(0.8, 1.2) * MEAN_BYTES)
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
