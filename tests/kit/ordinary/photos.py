"""JPEGs for timing, cut from the photographs that scikit-image and scikit-learn ship."""

import io
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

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


def cut(photograph, size, generator):
    scale = min(photograph.width / size[0], photograph.height / size[1]) * generator.uniform(0.8, 1)
    extent = np.multiply(size, scale)
    corner = generator.random(2) * (photograph.size - extent)
    return photograph.resize(size, Image.LANCZOS, (*corner, *corner + extent))


def jpeg(image, subsampling, wanted_bytes):
    """At the quality that comes nearest to that size."""
    files = []
    for quality in (85, 90, 93, 95, 96, 97, 98, 99, 100):
        image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
        files.append(file.getvalue())
    return min(files, key=lambda file: abs(len(file) - wanted_bytes))
