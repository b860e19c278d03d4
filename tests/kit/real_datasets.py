"""Small datasets over libraries that we know little or nothing of, as their guides write them."""

import json
import wave

import numpy as np
import torch
from loader_kit import Calls
from PIL import Image

# By name: the libraries that it needs, and a function from a folder to a dataset and its options.
DATASETS = {}


def dataset(libraries):
    return lambda make: DATASETS.setdefault(make.__name__, (libraries.split(), make))[1]


def _volumes(folder):
    import nibabel

    values = np.random.default_rng(0).random((8, 12, 12, 12), np.float32)
    paths = [str(folder / f"{number}.nii.gz") for number in range(8)]
    for path, volume in zip(paths, values, strict=True):
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), path)
    return paths


def _photographs(folder):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 48, 48, 3), np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number}.jpg")


@dataset("nibabel")
def nibabel_volumes(folder):
    import nibabel

    paths = _volumes(folder)
    return Calls(lambda index: nibabel.load(paths[index]).get_fdata()), {}


@dataset("monai nibabel")
def monai_volumes(folder):
    from monai import data, transforms

    steps = [
        transforms.LoadImaged("image"),
        transforms.EnsureChannelFirstd("image"),
        transforms.Spacingd("image", pixdim=(1.5, 1.5, 1.5)),
        transforms.RandFlipd("image", prob=0.5),
        transforms.RandSpatialCropd("image", roi_size=(4, 4, 4)),
    ]
    recipe = transforms.Compose(steps).set_random_state(1)
    volumes = data.Dataset([{"image": path} for path in _volumes(folder)], recipe)
    options = {"collate_fn": data.list_data_collate, "worker_init_fn": data.utils.worker_init_fn}
    return volumes, options


@dataset("torch_geometric")
def pyg_graphs(folder):
    from torch_geometric.datasets import FakeDataset
    from torch_geometric.loader.dataloader import Collater
    from torch_geometric.transforms import NormalizeFeatures

    graphs = FakeDataset(8, avg_num_nodes=9, avg_degree=2, transform=NormalizeFeatures())
    return graphs, {"collate_fn": Collater(graphs)}


@dataset("pycocotools torchvision")
def coco_masks(folder):
    from torchvision.datasets import CocoDetection

    _photographs(folder)
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 48, "height": 48} for n in range(8)]
    shapes = [
        {"id": n, "image_id": n, "category_id": 1, "segmentation": [[1, 1, 30, n, 20, 40]]}
        for n in range(8)
    ]
    content = {"images": images, "annotations": shapes, "categories": [{"id": 1}]}
    (folder / "labels.json").write_text(json.dumps(content))
    coco = CocoDetection(folder, folder / "labels.json")

    def sample(index):
        image, (shape,) = coco[index]
        return np.array(image), coco.coco.annToMask(shape)

    return Calls(sample), {}


@dataset("lightly torchvision")
def lightly_views(folder):
    from lightly.data import LightlyDataset
    from lightly.transforms import SimCLRTransform

    _photographs(folder)
    return LightlyDataset(str(folder), SimCLRTransform(input_size=16)), {}


@dataset("torchaudio soundfile")
def torchaudio_features(folder):
    import soundfile
    from torchaudio import transforms

    for number, samples in enumerate(np.random.default_rng(0).integers(-999, 999, (8, 4000), "i2")):
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(samples.tobytes())
    steps = [transforms.Resample(8000, 16000), transforms.MelSpectrogram(n_mels=16)]
    features = torch.nn.Sequential(*steps, transforms.TimeMasking(5))

    def sample(index):
        clip, _ = soundfile.read(folder / f"{index}.wav", dtype="float32")
        return features(torch.from_numpy(clip)[None])

    return Calls(sample), {}


@dataset("h5netcdf xarray")
def h5netcdf_fields(folder):
    import xarray

    values = np.random.default_rng(0).random((8, 5, 5))
    xarray.Dataset({"t2m": (("time", "y", "x"), values)}).to_netcdf(
        folder / "a.nc", engine="h5netcdf"
    )
    fields = xarray.open_dataset(folder / "a.nc", engine="h5netcdf")
    return Calls(lambda index: fields["t2m"].isel(time=index).values), {}
