"""`cache=` with MONAI, against torch."""

import functools

import pytest
import torch
from keeping_kit import advice_on, cached_as_torch, hits, misses
from loader_kit import METHODS, SPAWN, describe
from monai import data as monai_data
from monai import transforms as M
from ordinary import Setting, project_data

import fastloader

pytestmark = pytest.mark.imports("monai", "nibabel")


BOTH = ["image", "label"]


def scans(folder, *last, **options):
    steps = [
        M.LoadImaged(BOTH),
        M.EnsureChannelFirstd(BOTH),
        M.ScaleIntensityRanged("image", -57, 164, 0.0, 1.0, clip=True),
        M.Orientationd(BOTH, axcodes="RAS"),
        M.Spacingd(BOTH, pixdim=(1.5, 1.5, 1.5), mode=("bilinear", "nearest")),
        *last,
    ]
    files = project_data.scans(Setting(None, folder, None), 4)
    return monai_data.Dataset(files, M.Compose(steps, **options).set_random_state(0))


def patches():
    return M.RandSpatialCropd(BOTH, (8, 8, 8)), M.RandFlipd(BOTH, 0.5)


def with_records(samples):
    """Gives all that a sample knows of its past, and whether the worker's own steps are named."""
    steps = torch.utils.data.get_worker_info().dataset.transform.transforms
    (image,) = (sample["image"] for sample in samples)
    records = image.applied_operations
    assert records[0]["id"] == id(steps[3].ornt_transform)
    return (
        image.as_tensor(),
        image.affine,
        sorted(map(str, image.meta)),
        [it["class"] for it in records],
    )


@pytest.mark.parametrize("method", METHODS)
def test_monais_fixed_steps_run_once(tmp_path, method):
    options = {"worker_init_fn": monai_data.worker_init_fn, "multiprocessing_context": method}
    options |= {"batch_size": 1, "shuffle": True, "collate_fn": with_records}
    stats, _ = cached_as_torch(
        lambda: scans(tmp_path, *patches()), 3 - (method == SPAWN), **options
    )
    assert misses(stats)[:2] == [4, 0] and hits(stats)[1] == 4, stats[-1].shortcuts


def test_a_kept_validation_sample_can_be_undone(tmp_path):
    dataset = scans(tmp_path)
    loader = fastloader.DataLoader(dataset, None, collate_fn=lambda it: it, cache="64MiB")
    first, second = ([dataset.transform.inverse(it)["image"] for it in loader] for _ in range(2))
    assert describe([it.as_tensor() for it in first]) == describe([it.as_tensor() for it in second])
    assert loader.stats().cache_hits == 4 and loader.stats().shortcuts["cache"] == "used"


@pytest.mark.posix
def test_a_lazy_compose_keeps_only_its_files(tmp_path):
    build = functools.partial(scans, tmp_path, lazy=True)
    collate = lambda samples: [sample["image"].as_tensor() for sample in samples]  # noqa: E731
    stats, _ = cached_as_torch(lambda: build(*patches()), batch_size=1, collate_fn=collate)
    assert misses(stats) == [8, 0, 0]


def test_stats_advises_it(tmp_path):
    assert (
        "up to Spacingd"
        in advice_on(
            scans(tmp_path, *patches()), collate_fn=len, batch_size=1, num_workers=1
        ).finding
    )
