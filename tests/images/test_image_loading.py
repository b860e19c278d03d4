"""Whole programs over torchvision's datasets and the user's own, against torch's loader."""

import copy
import os

import datasets as hugging_face
import numpy as np
import psutil
import pytest
import torch
import webdataset
from image_kit import (
    MEAN,
    RESIZES_BY_FLOATS,
    STD,
    cifar,
    encode,
    epochs_like_torch,
    jpegs,
    mnist,
    next_draws,
    picture,
    training,
    write_folder,
)
from loader_kit import StockLoader, describe, run_script, same_as_torch, seed_all
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, random_split
from torchvision import datasets, transforms
from torchvision.transforms import v2

import fastloader
from fastloader.shortcuts import decision
from fastloader.shortcuts.images import pipeline
from fastloader.shortcuts.pillow import late

pytestmark = pytest.mark.imports("datasets", "torchvision", "webdataset")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"), jpegs(43))


def summary(stats):
    return stats.lane, stats.shortcuts.get("torchvision"), len(stats.native_fallbacks)


NATIVE, IN_PROCESSES = ("native", "used", 0), ("process", "used", 0)


def validation():
    steps = [transforms.Resize(36), transforms.CenterCrop(32), transforms.ToTensor()]
    return transforms.Compose([*steps, transforms.Normalize(MEAN, STD)])


def v2_tutorial():
    how = v2.InterpolationMode["BICUBIC" if RESIZES_BY_FLOATS else "BILINEAR"]
    steps = [
        v2.ToImage(),
        v2.ToDtype(torch.uint8, scale=True),
        v2.RandomResizedCrop((32, 24), interpolation=how),
    ]
    steps += [v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    return v2.Compose([*steps, v2.Normalize(MEAN, STD)])


def timms():
    import timm.data

    return timm.data.create_transform(32, True, color_jitter=None, interpolation="random")


def small_images(channels):
    steps = [transforms.RandomCrop(28, padding=4), transforms.RandomHorizontalFlip()]
    normalise = transforms.Normalize(MEAN[:channels], STD[:channels])
    return transforms.Compose([*steps, transforms.ToTensor(), normalise])


@pytest.mark.parametrize("recipe", [training, validation, v2_tutorial, timms])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 1}, {"num_workers": 3, "batch_size": 19}, {"persistent_workers": True}],
    ids=str,
)
def test_an_image_folder_is_wholly_native(root, recipe, options):
    assert summary(epochs_like_torch(datasets.ImageFolder(root, recipe()), **options)) == NATIVE


def test_no_process_is_forked_and_the_first_batch_is_shared(root):
    children = psutil.Process().children()
    loader = fastloader.DataLoader(datasets.ImageFolder(root, training(224)), 40, num_workers=2)
    next(iter(loader))
    for _ in range(2000):  # Whether a helper comes in time is up to the scheduler.
        next(iter(loader))
        if loader._session.keeper._idle[0].first_batch.helped:
            break
    assert loader._session.keeper._idle[0].first_batch.helped > 0
    assert set(psutil.Process().children()) <= set(children)


def test_imagenet(tmp_path):
    write_folder(tmp_path / "train", jpegs(9))
    torch.save(({f"class{n}": (f"name {n}",) for n in range(3)}, []), tmp_path / "meta.bin")
    assert summary(epochs_like_torch(datasets.ImageNet(tmp_path, transform=training()))) == NATIVE


def test_cifar_and_mnist(tmp_path, monkeypatch):
    colour = cifar(tmp_path, small_images(3), monkeypatch)
    assert summary(epochs_like_torch(colour, 70)) == NATIVE
    colour.data, colour.targets = np.ascontiguousarray(colour.data), np.array(colour.targets)
    assert summary(epochs_like_torch(colour)) == NATIVE
    resized = transforms.Compose([transforms.Resize(40), transforms.ToTensor()])
    for recipe in (transforms.ToTensor(), small_images(1), resized):
        assert summary(epochs_like_torch(mnist(tmp_path, recipe, datasets.FashionMNIST))) == NATIVE
    assert summary(epochs_like_torch(mnist(tmp_path, resized), num_workers=0)) == (
        "inline",
        "used",
        0,
    )
    colour.targets = colour.targets.astype(np.int32)
    assert summary(epochs_like_torch(colour)) == IN_PROCESSES


@pytest.mark.parametrize("workers", [0, 2])
def test_subsets_and_concatenations_draw_in_the_batchs_order(root, workers):
    first, second, third = (
        datasets.ImageFolder(root, each()) for each in (training, validation, timms)
    )
    part, _ = random_split(ConcatDataset([first, Subset(second, [5, -1, 2]), third]), [60, 29])
    stats = epochs_like_torch(part, 11, num_workers=workers)
    assert summary(stats) == ("native" if workers else "inline", "used", 0)


def test_changes_are_seen_at_the_next_pass(root, tmp_path, monkeypatch):
    def program(make):
        dataset = datasets.ImageFolder(write_folder(tmp_path, jpegs(12)), training())
        loader = make(dataset, 4, num_workers=2)
        steps = dataset.transform.transforms
        changes = [
            lambda: setattr(steps[0], "size", (20, 24)),
            lambda: setattr(steps[3], "mean", torch.tensor([0.1, 0.2, 0.3])),
            lambda: steps[3].mean.add_(1),
            lambda: steps.insert(1, transforms.ColorJitter(0.3)),
            lambda: steps.pop(1),
            dataset.samples.reverse,
            lambda: dataset.samples.__setitem__(0, (dataset.samples[0][0], 77)),
            lambda: write_folder(tmp_path, jpegs(12, seed=5)),
            lambda: dataset.samples.__setitem__(
                slice(None), [(p, float(n)) for p, n in dataset.samples]
            ),
            lambda: setattr(dataset, "samples", datasets.ImageFolder(root).samples),
        ]
        results, lanes = [list(loader)], []
        for change in changes:
            change()
            results.append(list(loader))
            lanes.append(make is StockLoader or loader.stats().lane == "native")
        assert make is StockLoader or [n for n, native in enumerate(lanes) if not native] == [3, 8]
        return results

    same_as_torch(program)


def test_a_pass_keeps_the_list_the_labels_and_the_folder_that_it_began_with(root, monkeypatch):
    def program(make):
        monkeypatch.chdir(root.parent)
        dataset = datasets.ImageFolder(root.name, training())
        iterator = iter(make(dataset, 2, num_workers=2))
        first = next(iterator), next(iterator)
        dataset.samples[:] = [("gone", 0)] * len(dataset)
        dataset.transform.transforms.clear()
        monkeypatch.chdir("/")
        return first, list(iterator)

    assert summary(same_as_torch(program).stats()) == NATIVE


def test_persistent_workers_miss_a_change_as_torchs_do_and_say_so(root):
    def program(make):
        dataset = datasets.ImageFolder(root, training())
        loader = make(dataset, 4, num_workers=2, persistent_workers=True)
        first = next(iter(loader))  # The batches that were loaded ahead have drawn too.
        dataset.transform = validation()
        return first, list(loader)

    with pytest.warns(UserWarning, match="transform.* has changed"):
        assert summary(same_as_torch(program).stats()) == NATIVE


def test_paths_of_any_letters(tmp_path):
    for name in ("schön 猫", os.fsdecode(b"caf\xe9")):
        dataset = datasets.ImageFolder(write_folder(tmp_path / name, jpegs(6)), training())
        assert summary(epochs_like_torch(dataset)) == NATIVE


def test_the_options_of_ours_give_the_same_batches_on_both_lanes(root):
    dataset = datasets.ImageFolder(root, training())
    promised = epochs_like_torch(dataset, ours={"reuse_workers": "always"})
    assert summary(promised) == NATIVE and promised.passes_loaded_ahead

    def batches(shortcuts):
        seed_all(0)
        automatic = fastloader.DataLoader(dataset, 4, True, num_workers="auto", shortcuts=shortcuts)
        results = [list(automatic)]
        first, second = (
            fastloader.DataLoader(dataset, 4, True, num_workers=2, shortcuts=shortcuts)
            for _ in "12"
        )
        next(iter(first))
        second.load_state_dict(first.state_dict())
        results.append(list(second))
        assert (automatic.stats().lane == second.stats().lane == "native") == shortcuts
        return describe(results)

    assert batches(True) == batches(False)


@pytest.mark.parametrize("recipe", [training, v2_tutorial, timms])
@pytest.mark.parametrize("workers", [0, 2])
def test_later_python_code_draws_what_it_would_have(root, recipe, workers):
    dataset = datasets.ImageFolder(root, recipe(), target_transform=lambda n: n + torch.rand(()))
    stats = epochs_like_torch(dataset, collate_fn=next_draws, num_workers=workers)
    assert summary(stats) == ("process" if workers else "inline", "used", 0)
    assert stats.worker_starts == min(workers, 1)


@pytest.mark.parametrize("recipe", [training, v2_tutorial])
def test_without_workers_batches_have_torchs_memory_format(root, recipe):
    dataset = datasets.ImageFolder(root, recipe())
    same_as_torch(lambda make: [images.stride() for images, _ in make(dataset, 4)])


def test_a_worker_init_fn_runs_in_a_process(root):
    dataset = datasets.ImageFolder(root, training())
    assert summary(epochs_like_torch(dataset, worker_init_fn=torch.manual_seed)) == IN_PROCESSES


def test_spawned_workers(root, tmp_path):
    script = f"""
        import torch, fastloader
        from torchvision import datasets, transforms as t
        if __name__ == "__main__":
            steps = t.Compose([t.RandomResizedCrop(16), t.RandAugment(), t.ToTensor()])
            dataset, results = datasets.ImageFolder({str(root)!r}, steps), []
            for kind, method in ((torch.utils.data.DataLoader, "fork"), (fastloader.DataLoader,
            "spawn")):
                torch.manual_seed(0)
                loader = kind(dataset, 4, num_workers=1, multiprocessing_context=method)
                results.append(torch.cat([images for _ in "12" for images, _ in loader]))
            print(torch.equal(*results), loader.stats().shortcuts["torchvision"])
    """
    assert run_script(tmp_path, script) == "True used in part: RandAugment runs in Python\n"


class Own(torch.utils.data.Dataset):
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(root.rglob("*.jpg")), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index])), index


def test_the_users_own_class(root):
    dataset = Own(root, training())
    assert summary(epochs_like_torch(dataset)) == IN_PROCESSES
    only_in_workers = "not used: torchvision is patched only in worker processes"
    assert summary(epochs_like_torch(dataset, num_workers=0)) == ("inline", only_in_workers, 0)
    assert transforms.Compose.__call__.__globals__["__name__"].startswith("torchvision")


def test_a_compose_that_is_made_anew_for_each_sample(root):
    assert summary(epochs_like_torch(Own(root, lambda image: training()(image)))) == IN_PROCESSES

    def ever_new(image):
        shift = transforms.Normalize(torch.rand(3), STD)
        return transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor(), shift])(image)

    stats = epochs_like_torch(ConcatDataset([Own(root, ever_new)] * 2), num_workers=1)
    assert stats.shortcuts["torchvision"].startswith("used in part")


def test_hugging_face_and_webdataset(root, tmp_path):
    files, recipe = jpegs(20), training()
    table = hugging_face.Dataset.from_dict({"image": [{"bytes": f, "path": None} for f in files]})
    table = table.cast_column("image", hugging_face.Image())
    table.set_transform(lambda rows: {"pixels": [recipe(x.convert("RGB")) for x in rows["image"]]})
    assert summary(epochs_like_torch(table)) == IN_PROCESSES
    with webdataset.ShardWriter(str(tmp_path / "%d.tar"), maxcount=10) as writer:
        for number, file in enumerate(files):
            writer.write({"__key__": str(number), "jpg": file, "cls": number})
    stream = webdataset.WebDataset(str(tmp_path / "{0..1}.tar"), shardshuffle=False)
    stream = stream.decode("pil").to_tuple("jpg", "cls").map_tuple(recipe, int)
    assert summary(epochs_like_torch(stream, shuffle=False)) == IN_PROCESSES


def test_hugging_face_and_webdataset_hand_over_their_images_undecoded(tmp_path):
    files = [encode(picture(140, 130, seed)) for seed in range(6)]
    table = hugging_face.Dataset.from_dict({"image": [{"bytes": f, "path": None} for f in files]})
    table = table.cast_column("image", hugging_face.Image())
    table.set_transform(lambda rows: {"late": [*map(late.is_late, rows["image"])]})
    with webdataset.TarWriter(str(tmp_path / "0.tar")) as writer:
        for number, file in enumerate(files):
            writer.write({"__key__": str(number), "jpg": file})
    stream = webdataset.WebDataset(str(tmp_path / "0.tar"), shardshuffle=False).decode("pil")
    for dataset in (table, stream.map(lambda sample: {"late": late.is_late(sample["jpg"])})):
        with fastloader.DataLoader(dataset, 3, num_workers=1) as loader:
            assert list(loader)[-1]["late"].all()  # The first two are compared with Pillow's.


class Darker(transforms.ToTensor):
    def __call__(self, image):
        return super().__call__(image) / 2


class Shifted(datasets.ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label + 1


def hooked(dataset, patch):
    dataset.transform.transforms[3].register_forward_hook(lambda _, __, result: -result)


def with_own_method(dataset, patch):
    dataset.transform.transforms[0].get_params = lambda *_: (1, 2, 30, 20)


def subclassed(dataset, patch):
    dataset.transform.transforms[2] = Darker()


UNUSUAL = {
    "Normalize runs in Python": hooked,
    "RandomResizedCrop runs in Python": with_own_method,
    "Darker runs in Python": subclassed,
    "RandomHorizontalFlip runs in Python": lambda _, patch: patch.setattr(
        transforms.RandomHorizontalFlip, "forward", lambda self, image: image
    ),
    "Image.transpose has been replaced": lambda _, patch: patch.setattr(
        Image.Image, "transpose", lambda self, _: self
    ),
    "Image.open has been replaced": lambda _, patch: patch.setattr(
        Image, "open", lambda file, real=Image.open: real(file).rotate(5)
    ),
    "its loader is not torchvision's own": lambda dataset, _: setattr(
        dataset, "loader", lambda path: Image.open(path).rotate(5)
    ),
    "collate_fn is Python code": None,
}


@pytest.mark.parametrize("reason", UNUSUAL)
def test_what_the_user_has_changed_runs_as_written(root, reason, monkeypatch):
    dataset, options = datasets.ImageFolder(root, training()), {"collate_fn": list}
    if change := UNUSUAL[reason]:
        change(dataset, monkeypatch)
        options = {}
    stats = epochs_like_torch(dataset, **options)
    assert stats.lane == "process" and reason in str(stats)


def test_a_subclass_of_a_dataset_keeps_its_own_getitem(root):
    assert summary(epochs_like_torch(Shifted(root, training()))) == IN_PROCESSES


def test_images_of_any_size_and_other_formats_are_fused_in_processes(root, tmp_path):
    free = transforms.Compose([transforms.Resize(20), transforms.ToTensor()])
    assert summary(epochs_like_torch(datasets.ImageFolder(root, free), 1)) == IN_PROCESSES
    (tmp_path / "class").mkdir()
    for number in range(6):
        (tmp_path / "class" / f"{number}.png").write_bytes(encode(picture(50, 40, number), "PNG"))
    stats = epochs_like_torch(datasets.ImageFolder(tmp_path, training()))
    assert summary(stats)[:2] == (
        "process",
        "used in part: Pillow decodes a file, since it is not a JPEG file",
    )


def test_another_default_dtype(root):
    torch.set_default_dtype(torch.float64)
    try:
        stats = epochs_like_torch(datasets.ImageFolder(root, training()))
    finally:
        torch.set_default_dtype(torch.float32)
    assert summary(stats) == ("process", "not used: torch's default dtype is not float32", 0)


def test_switched_off_by_the_user(root):
    dataset = datasets.ImageFolder(root, training())
    stats = epochs_like_torch(dataset, ours={"shortcuts": False})
    assert summary(stats) == ("process", "not used: shortcuts=False", 0)
    threads = fastloader.DataLoader(dataset, 4, num_workers=2, worker_mode="thread")
    assert len(list(threads)) == 11
    assert summary(threads.stats())[1] == "not used: worker threads share the global generators"


@pytest.mark.parametrize("options", [{}, {"collate_fn": list}, {"num_workers": 0}], ids=str)
def test_a_library_that_has_changed_switches_it_off_with_one_warning(root, options, monkeypatch):
    """As a later torchvision might: its flip draws once more."""
    source = "def forward(self, img):\n    torch.rand(2)\n    return F.hflip(img)"
    exec(source, vars(transforms.transforms), made := {})
    list(fastloader.DataLoader(datasets.ImageFolder(root, training()), 50))  # Passes fixed cases.
    monkeypatch.setattr(transforms.RandomHorizontalFlip, "forward", made["forward"])
    monkeypatch.setattr(pipeline, "_fused", {})
    try:
        with pytest.warns(UserWarning, match="shortcut for torchvision is switched off") as caught:
            stats = epochs_like_torch(datasets.ImageFolder(root, training()), **options)
    finally:
        decision.switched_off.clear()
    assert len([each for each in caught if "switched off" in str(each.message)]) == 1
    assert stats.shortcuts["torchvision"].startswith("not used: its result differed")


@pytest.mark.parametrize("library", ["torchvision.transforms", "torchvision.transforms.v2"])
def test_a_difference_that_few_samples_show_is_found_on_fixed_cases(root, tmp_path, library):
    script = f"""
        import warnings, torch, fastloader, torchvision, {library} as library
        for method in ("forward", "transform"):  # Its draw stays, and it never flips.
            source = "lambda self, image, *drawn: image if drawn else (torch.rand(1), image)[1]"
            unflipped = eval(source, dict(__name__=library.__name__, torch=torch))
            setattr(library.RandomVerticalFlip, method, unflipped)
        steps = [library.Resize((8, 8)), library.RandomVerticalFlip(0.01), library.PILToTensor()]
        dataset = torchvision.datasets.ImageFolder({str(root)!r}, library.Compose(steps))
        with warnings.catch_warnings(record=True) as caught:
            list(loader := fastloader.DataLoader(dataset, 4, num_workers=2))
        print(len(caught), loader.stats().shortcuts["torchvision"])
    """
    differed = "its result differed from the library's on fixed cases"
    assert run_script(tmp_path, script) == f"1 not used: {differed}\n"


def test_a_copied_loader_and_an_abandoned_pass(root):
    loader = fastloader.DataLoader(datasets.ImageFolder(root, training(224)), 8, num_workers=2)
    for _ in range(30):
        iter(loader)
    assert len(list(copy.deepcopy(loader))) == len(list(loader)) == 6


class Jitters(transforms.ColorJitter):
    """One jitter is too small a part of the loading to be named on a busy machine."""

    def forward(self, image):
        for _ in range(12):
            image = super().forward(image)
        return image


def test_advice_names_the_step_that_stays_in_python(root):
    steps = [transforms.RandomResizedCrop(160), Jitters(0.4, 0.4, 0.4, 0.1), transforms.ToTensor()]
    dataset = datasets.ImageFolder(root, transforms.Compose(steps))

    def stats():
        with fastloader.DataLoader(dataset, 4, num_workers=2) as loader:
            for _ in range(3):
                list(loader)
            return loader.stats()

    before = stats()
    (remedy,) = [it for it in before.remedies if "Jitters runs in Python" in it.finding]
    assert "ArrayDataset" not in str(before)
    exec(remedy.line, {"dataset": dataset})
    assert summary(stats()) == NATIVE
