"""The projects' generated data, in the layouts and sizes of the sets that they train on."""

import json

import numpy as np

from ordinary import data

IMAGENET, COCO, WEB = (500, 375), (640, 480), (1024, 768)
_BYTES_FOR_A_PIXEL = {IMAGENET: 0.58, COCO: 0.52, WEB: 0.3}


def _name(setting, kind, count):
    return setting.folder / f"{kind}-{'tiny' if setting.size == 'tiny' else 'whole'}-{count}"


def jpegs(setting, count, size):
    """Yields distinct files and their sizes. Heights vary, and a quarter are upright."""
    from ordinary import photos

    rng = np.random.default_rng(0)
    sources = [] if setting.size == "tiny" else photos.photographs()
    for number in range(count):
        turn = -1 if number % 8 < 2 else 1
        width, height = (size[0], int(size[1] * rng.uniform(0.89, 1.11)))[::turn]
        if sources:
            image = photos.cut(sources[number % len(sources)], (width, height), rng)
            wanted_bytes = rng.uniform(0.8, 1.2) * _BYTES_FOR_A_PIXEL[size] * width * height
            yield photos.jpeg(image, number % 2 * 2, wanted_bytes), (width, height)
        else:
            yield data.photo(number, (width // 8, height // 8)), (width // 8, height // 8)


def image_folder(setting, count, size=IMAGENET):
    def write(folder):
        for number, (content, _) in enumerate(jpegs(setting, count, size)):
            (path := folder / data.photo_name(number)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    return data.made(_name(setting, f"photographs-{size[0]}", count), write)


def _outlines(rng, size, count):
    """Yields polygons of some 25 corners, most of them small, as COCO's are."""
    for _ in range(count):
        radii = np.multiply(size, 0.05 + 0.35 * rng.random() ** 3)
        centre = rng.uniform(radii, size - radii)
        angles = np.linspace(0, 2 * np.pi, rng.integers(8, 42), endpoint=False)
        reach = rng.uniform(0.7, 1, (len(angles), 1))
        yield centre + radii * reach * np.stack([np.cos(angles), np.sin(angles)], 1)


def voc(setting, count):
    """Pascal VOC's segmentation set, whose masks are PNGs with a palette."""

    def write(root):
        from PIL import Image, ImageDraw

        rng, base = np.random.default_rng(0), root / "VOCdevkit/VOC2012"
        for part in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
            (base / part).mkdir(parents=True)
        for number, (content, size) in enumerate(jpegs(setting, count, IMAGENET)):
            (base / f"JPEGImages/{number}.jpg").write_bytes(content)
            mask = Image.new("P", size)
            mask.putpalette(rng.bytes(768))
            for outline in _outlines(rng, size, rng.integers(1, 6)):
                label = int(rng.integers(1, 21))
                ImageDraw.Draw(mask).polygon(outline.ravel().tolist(), label, 255, width=3)
            mask.save(base / f"SegmentationClass/{number}.png")
        (base / "ImageSets/Segmentation/train.txt").write_text("\n".join(map(str, range(count))))

    return data.made(_name(setting, "voc", count), write)


def coco(setting, count):
    """Seven objects to an image on average, both in COCO's JSON and in YOLO's text files."""

    def write(root):
        rng, images, objects = np.random.default_rng(0), [], []
        for part in ("images", "labels"):
            (root / part).mkdir(parents=True)
        for number, (content, size) in enumerate(jpegs(setting, count, COCO)):
            (root / f"images/{number}.jpg").write_bytes(content)
            images.append(
                {"id": number, "file_name": f"{number}.jpg", "width": size[0], "height": size[1]}
            )
            lines = []
            for outline in _outlines(rng, size, rng.integers(1, 14)):
                label, corner, extent = int(rng.integers(80)), outline.min(0), np.ptp(outline, 0)
                objects.append(
                    {
                        "id": len(objects),
                        "image_id": number,
                        "category_id": label,
                        "segmentation": [outline.round(2).ravel().tolist()],
                        "bbox": [*corner.round(2), *extent.round(2)],
                        "area": extent.prod() / 2,
                        "iscrowd": 0,
                    }
                )
                box = [*(corner + extent / 2) / size, *extent / size]
                lines.append(" ".join([str(label), *(f"{value:.6f}" for value in box)]))
            (root / f"labels/{number}.txt").write_text("\n".join(lines))
        categories = [{"id": label, "name": str(label)} for label in range(80)]
        content = {"images": images, "annotations": objects, "categories": categories}
        (root / "instances.json").write_text(json.dumps(content))

    return data.made(_name(setting, "coco", count), write)


def captioned_images(setting, count):
    """An Arrow dataset that holds the bytes of its JPEGs, as those on the Hub do."""

    def write(folder):
        import datasets

        images = [{"bytes": content, "path": None} for content, _ in jpegs(setting, count, WEB)]
        table = datasets.Dataset.from_dict(
            {"image": images, "text": data.sentences(setting, count)}
        )
        table.cast_column("image", datasets.Image()).save_to_disk(folder)

    return data.made(_name(setting, "captioned", count), write)


def scans(setting, count):
    """Pairs of compressed NIfTI volumes: a noisy body in air, and the mask of an organ."""

    def write(folder):
        import nibabel

        folder.mkdir()
        rng, shape = np.random.default_rng(0), setting.count((24, 24, 12), *[(256, 256, 48)] * 2)
        places = np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij")
        for number in range(count):
            organ = sum((axis - rng.uniform(-0.2, 0.2)) ** 2 for axis in places) < 0.2
            tissue = rng.normal(40, 25, shape) + 60 * organ
            volume = np.where(places[0] ** 2 + places[1] ** 2 < 0.7, tissue, -1024)
            for name, voxels in ("image", volume.astype("i2")), ("label", organ.astype("u1")):
                scan = nibabel.Nifti1Image(voxels, np.diag([-1.2, 1.2, 4, 1]))
                nibabel.save(scan, folder / f"{name}{number}.nii.gz")

    folder = data.made(_name(setting, "scans", count), write)
    return [
        {name: str(folder / f"{name}{number}.nii.gz") for name in ("image", "label")}
        for number in range(count)
    ]


def molecules(setting, count):
    """The raw files of a set of graphs in the TU format, with some 25 atoms to a graph."""

    def write(root):
        (raw := root / "MOLECULES/raw").mkdir(parents=True)
        rng = np.random.default_rng(0)
        graph_of = np.repeat(np.arange(count), rng.integers(10, 40, count))
        atoms = np.arange(len(graph_of))
        bonds = np.stack([atoms[:-1], atoms[1:]], 1)[graph_of[:-1] == graph_of[1:]]
        bonds = np.stack([bonds, bonds[:, ::-1]], 1).reshape(-1, 2)
        tables = {
            "A": bonds + 1,
            "graph_indicator": graph_of + 1,
            "graph_labels": rng.integers(0, 2, count),
            "node_labels": rng.integers(0, 37, len(atoms)),
            "edge_labels": rng.integers(0, 4, len(bonds)),
        }
        for name, table in tables.items():
            np.savetxt(raw / f"MOLECULES_{name}.txt", table, "%d", ", ")

    return data.made(_name(setting, "molecules", count), write)


def scenes(setting, count):
    """Adjoining GeoTIFFs of four bands, in compressed tiles."""

    def write(folder):
        import rasterio

        folder.mkdir()
        rng, side = np.random.default_rng(0), setting.count(128, 2048, 2048)
        layout = {"tiled": True, "compress": "deflate", "count": 4, "dtype": "uint16"}
        for number in range(count):
            place = rasterio.Affine(10, 0, 400_000 + 10 * side * number, 0, -10, 5_000_000)
            fields = (
                rng.integers(500, 4000, (4, side // 32, side // 32)).repeat(32, 1).repeat(32, 2)
            )
            with rasterio.open(
                folder / f"{number}.tif", "w", "GTiff", side, side, crs="EPSG:32632",
                transform=place, **layout,
            ) as file:  # fmt: skip
                file.write((fields + rng.integers(0, 64, fields.shape)).astype("u2"))

    return data.made(_name(setting, "scenes", count), write)
