"""Our datasets with a torchvision transform for a field, against that on Pillow's image."""

import io
import pickle
import tarfile

import h5py
import numpy as np
import pytest
import torch
from image_kit import encode, jpegs, picture, training
from loader_kit import Calls, StockLoader, describe, seed_all
from PIL import Image
from record_writers import write_array_record, write_mds
from torch.utils.data import ConcatDataset
from torchvision import transforms

import fastloader
from fastloader import ArrayDataset, Convert, RecordDataset

pytestmark = pytest.mark.imports("torchvision")

FILES = [*jpegs(22), encode(picture(50, 60).convert("CMYK"))]


def rgb(index):
    return Image.open(io.BytesIO(FILES[index])).convert("RGB")


def write_tar(path, files=FILES):
    with tarfile.open(path, "w") as shard:
        for number, file in enumerate(files):
            for extension, value in (
                ("jpg", file),
                ("cls", b"%d" % number),
                ("png", FILES[-number]),
            ):
                member = tarfile.TarInfo(f"{number}.{extension}")
                member.size = len(value)
                shard.addfile(member, io.BytesIO(value))
    return path


def tar(folder, recipe):
    dataset = RecordDataset(
        write_tar(folder / "a.tar"), transform={"jpg": recipe, "png": recipe, "cls": int}
    )
    order = list(dataset[0])

    def sample(index):
        makers = {"__key__": lambda: str(index), "cls": lambda: index}
        makers |= {"jpg": lambda: recipe(rgb(index)), "png": lambda: recipe(rgb(-index))}
        return {name: makers[name]() for name in order}

    return dataset, sample


def mds(folder, recipe):
    samples = [{"image": file, "label": number} for number, file in enumerate(FILES)]
    write_mds(folder, {"image": "bytes", "label": "int"}, samples, compression="zstd")
    dataset = RecordDataset(folder, transform={"image": recipe})
    return dataset, lambda index: {"image": recipe(rgb(index)), "label": index}


def mds_of_images(folder, recipe):
    write_mds(folder, {"image": "png"}, [{"image": rgb(index)} for index in range(len(FILES))])
    return RecordDataset(folder, transform={"image": recipe}), lambda i: {"image": recipe(rgb(i))}


def array_record(folder, recipe):
    path = write_array_record(folder / "a.array_record", FILES)
    return RecordDataset(path, transform=recipe), lambda index: recipe(rgb(index))


def hdf5(folder, recipe):
    with h5py.File(path := folder / "a.h5", "w") as file:
        images = file.create_dataset("images", (len(FILES),), h5py.vlen_dtype(np.uint8))
        for number, value in enumerate(FILES):
            images[number] = np.frombuffer(value, np.uint8)
        file["labels"] = np.arange(len(FILES), dtype=np.uint8)
    arrays = [fastloader.open(path, key) for key in ("labels", "images", "labels")]
    dataset = ArrayDataset(*arrays, transform=(None, recipe, Convert(dtype="float32")))
    return dataset, lambda index: (np.uint8(index), recipe(rgb(index)), np.float32(index))


def compare(dataset, oracle, **options):
    results = []
    for kind, each in ((StockLoader, oracle), (fastloader.DataLoader, dataset)):
        seed_all(0)
        loader = kind(each, 5, shuffle=True, **{"num_workers": 2, **options})
        results.append(describe([list(loader) for _ in range(2)]))
    assert results[0] == results[1]
    return loader.stats()


@pytest.mark.parametrize("make", [tar, mds, mds_of_images, array_record, hdf5])
def test_each_reader(make, tmp_path):
    dataset, sample = make(tmp_path, training())
    oracle = Calls(sample, len(FILES))
    for lane, options in [
        ("native", {}),
        ("native", {"persistent_workers": True}),
        ("process", {"worker_init_fn": torch.manual_seed}),
        ("inline", {"num_workers": 0}),
    ]:
        stats = compare(dataset, oracle, **options)
        assert (stats.lane, stats.native_fallbacks) == (lane, {})
        assert stats.shortcuts["torchvision"].startswith("used in part: Pillow decodes a file")
    compare(
        ConcatDataset([dataset, pickle.loads(pickle.dumps(dataset))]), ConcatDataset([oracle] * 2)
    )


@pytest.mark.parametrize("make", [tar, hdf5])
def test_with_an_unknown_step(make, tmp_path):
    dataset, sample = make(tmp_path, training(32, transforms.RandAugment()))
    stats = compare(dataset, Calls(sample, len(FILES)))
    assert stats.lane == "process" and "not native: RandAugment runs in Python" in str(stats)


def test_shortcuts_false_runs_the_transform_as_written(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTLOADER_SHORTCUTS", "0")
    dataset, sample = tar(tmp_path, training())
    assert compare(dataset, Calls(sample, len(FILES))).lane == "process"


def test_a_compose_that_decodes_by_itself_still_gets_the_bytes(tmp_path):
    decode = transforms.Lambda(lambda file: Image.open(io.BytesIO(file)).convert("RGB"))
    path = write_array_record(tmp_path / "a.array_record", FILES)
    dataset = RecordDataset(path, transform=transforms.Compose([decode, training()]))
    compare(dataset, Calls(lambda index: training()(rgb(index)), len(FILES)))


def test_persistent_workers_read_a_replaced_shard(tmp_path):
    recipe = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    path = write_tar(tmp_path / "a.tar", FILES[:4])
    dataset = RecordDataset(path, columns=["jpg"], transform={"jpg": recipe})
    loader = fastloader.DataLoader(dataset, 4, num_workers=2, persistent_workers=True)
    list(loader)
    write_tar(path, FILES[4:8])
    (batch,) = loader
    assert torch.equal(batch["jpg"], torch.stack([recipe(rgb(index)) for index in range(4, 8)]))
    assert (loader.stats().lane, loader.stats().native_fallbacks) == ("native", {})


def test_a_bad_image_names_its_field_and_its_record(tmp_path):
    path = write_tar(tmp_path / "a.tar", [*FILES[:6], b"no image"])
    loader = fastloader.DataLoader(
        RecordDataset(path, transform={"jpg": training()}), 4, num_workers=2
    )
    with pytest.raises(Image.UnidentifiedImageError) as caught:
        list(loader)
    assert f"field 'jpg' of record 6 of {str(path)!r}" in str(caught.value) + str(
        getattr(caught.value, "__notes__", "")
    )


def test_fields_that_hold_no_image_files_are_refused(tmp_path):
    with pytest.raises(TypeError, match=r"uint8\[8, 8, 3\]. It needs one image file"):
        ArrayDataset(np.zeros((4, 8, 8, 3), np.uint8), transform=[training()])
    write_mds(tmp_path, {"label": "int"}, [{"label": 1}])
    with pytest.raises(TypeError, match="field 'label', but it holds int"):
        RecordDataset(tmp_path, transform={"label": training()})[0]
    with pytest.raises(TypeError, match="for field 'label'"):
        RecordDataset(tmp_path, transform={"label": lambda label: label})
