"""Steps, episodes, padding and random windows, against NumPy on the whole array."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from array_cases import (
    Sliceable,
    assert_loads_like,
    assert_same,
    assert_same_batch,
    numbered,
    pick,
    random_array,
    random_values,
    write_chunked,
)
from torch.utils.data import ConcatDataset, Subset

import fastloader
from fastloader import ArrayDataset


def by_numpy(fields, steps, ends, pad, stride):
    offsets = [0, *(step for some in steps.values() for step in np.ravel(some))]
    samples = []
    for first, end in itertools.pairwise([0, *ends]):
        fit = [
            t
            for t in range(first, end)
            if pad or first <= t + min(offsets) <= t + max(offsets) < end
        ]
        samples += [
            {
                name: values[np.clip(np.add(time, steps.get(name, 0)), first, end - 1)]
                for name, values in fields.items()
            }
            for time in fit[::stride]
        ]
    return samples


@pytest.mark.parametrize("seed", range(60))
def test_steps_and_windows_in_episodes(tmp_path, seed):
    rng, rows = np.random.default_rng(seed), 40
    inner = {"x": (3, 4), "y": (5,), "z": ()}
    fields = {
        n: random_values(rng, (rows, *s), pick(rng, ["u1", "i4", "f8"])) for n, s in inner.items()
    }
    arrays = {name: random_array(rng, tmp_path, values)[0] for name, values in fields.items()}
    if seed % 2:
        arrays["x"], fields["x"] = arrays["x"].view[::-1, [2, 0]], fields["x"][::-1, [2, 0]]
    ends = pick(rng, [None, [*sorted(rng.integers(rows + 1, size=2)), rows]])
    options = {"episode_ends": ends, "pad": pick(rng, [None, "edge"]), "stride": pick(rng, [1, 3])}
    if seed % 3:
        steps = {"x": rng.integers(-5, 6, 4).tolist(), "y": pick(rng, [6, [6], range(-2, 3), -1])}
        dataset = ArrayDataset(arrays, steps=steps, **options)
    else:
        steps = dict.fromkeys(fields, range(4))
        dataset = ArrayDataset(arrays, window=4, **options)
    expected = by_numpy(fields, steps, ends or [rows], options["pad"], options["stride"])
    assert len(dataset) == len(expected)
    for index in (0, -1, len(expected) // 2):
        for name, values in pickle.loads(pickle.dumps(dataset))[index].items():
            assert_same(values, expected[index][name])
    if all(array.native for array in arrays.values()):
        assert_loads_like(dataset, expected, "native")
    else:
        assert_same_batch(*(list(fastloader.DataLoader(each, 7)) for each in (dataset, expected)))


def test_patches_of_a_view_stop_at_episodes():
    values = numbered(12, 6, 2)
    view = fastloader.open(values).view[:, ::-1]
    dataset = ArrayDataset(view, window=(3, 2), stride=(2, 4), episode_ends=[5, 12])
    places = itertools.product([0, 2, 5, 7, 9], [0, 4])
    expected = [(values[:, ::-1][t : t + 3, y : y + 2].copy(),) for t, y in places]
    assert_loads_like(dataset, expected, "native")


def test_the_fields_of_a_tuple_are_named_by_position_and_converted_by_channel():
    values, scale = numbered(9, 2, 3), np.float32([2, 3]).reshape(2, 1)
    expected = [(np.float32(values[t - 1 : t + 1]) * scale, values[t + 2]) for t in range(1, 7)]
    for steps in ({0: [-1, 0], 1: 2}, ([-1, 0], 2)):
        transform = (fastloader.Convert(scale=scale), None)
        assert_loads_like(
            ArrayDataset(values, values, steps=steps, transform=transform), expected, "native"
        )


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"steps": {"q": [0]}}, ValueError, r"\['q'\].*\['x', 'y', 'label'\]"),
        ({"steps": {"y": []}}, ValueError, "field 'y'"),
        ({"steps": {"y": [0.5]}}, TypeError, "field 'y'"),
        ({"steps": {"y": [[0]]}}, TypeError, "field 'y'"),
        ({"steps": {"y": [2**62]}}, ValueError, "field 'y'"),
        ({"steps": [0, 1, 2]}, TypeError, "which field"),
        ({"steps": {"y": [10]}}, ValueError, "No sample fits.*field 'y'"),
        ({"steps": {"y": [5]}, "episode_ends": [5, 10]}, ValueError, "longest episode has 5"),
        ({"steps": {"y": [0]}, "window": 2}, ValueError, "not both"),
        ({"episode_ends": [4, 9]}, ValueError, "is 9, but field 'x'.* has 10"),
        ({"episode_ends": [6, 4, 10]}, ValueError, "entry 1 is 4"),
        ({"episode_ends": [2.5, 10]}, TypeError, "episode_ends"),
        ({"pad": "zeros"}, ValueError, "pad must be"),
        ({"random_window": (2, 9)}, ValueError, "does not fit in field 'x'"),
        ({"random_window": (2, 2, 2)}, ValueError, "does not fit in field 'y'"),
        ({"random_window": (2, 2)}, ValueError, r"\(6, 8\) in field 'x'.*\(5, 8\) in field 'y'"),
        ({"random_window": 0}, ValueError, "random_window"),
    ],
)
def test_a_wrong_combination_is_refused_when_the_dataset_is_made(options, error, words):
    arrays = {"x": numbered(10, 2, 6, 8), "y": numbered(10, 5, 8), "label": numbered(10)}
    with pytest.raises(error, match=words):
        ArrayDataset(arrays, **options)


def test_a_subclass_may_have_attributes_with_the_names_of_the_arguments():
    class Mine(ArrayDataset):
        def __init__(self, values):
            super().__init__(values)
            self.steps, self.pad, self.episode_ends, self.random_window = 5, 2, "mine", True

    assert_loads_like(Mine(numbered(9, 2)), list(zip(numbered(9, 2))), "native")


WINDOW = (4, 5, 6)


def volumes(folder, transform=None):
    """Each element says where it is, and in which volume."""
    members = []
    for number, shape in enumerate([(30, 31, 32), (40, 20, 25), (22, 38, 30)]):
        label = np.ravel_multi_index(np.indices(shape), (64,) * 3) + number * 64**3
        image = fastloader.open(
            write_chunked(folder / f"{number}.h5", np.stack([label, -label]), 1)
        )
        fields = image.view[None], label[None], np.array([number])
        members.append(ArrayDataset(*fields, random_window=WINDOW, transform=transform))
    return ConcatDataset(members)


def two_epochs(dataset, **options):
    torch.manual_seed(0)
    with fastloader.DataLoader(dataset, 5, sampler=[0, 1, 0, 0, 2] * 6, **options) as loader:
        return [*loader, *loader], loader.stats()


def test_random_windows_are_real_patches_and_differ_at_each_turn(tmp_path):
    batches, stats = two_epochs(volumes(tmp_path), num_workers=2)
    assert stats.lane == "native" and not stats.native_fallbacks
    image, label, number = (torch.cat(column) for column in zip(*batches, strict=True))
    corners = label[:, :1, :1, :1]
    offsets = torch.tensor(np.ravel_multi_index(np.indices(WINDOW), (64,) * 3))
    assert torch.equal(label, corners + offsets) and torch.equal(corners.ravel() // 64**3, number)
    assert torch.equal(image, torch.stack([label, -label], 1))
    assert len(corners.unique()) == len(corners) == 60


def test_every_place_is_as_likely():
    dataset = ArrayDataset(numbered(1, 4, 5), random_window=(2, 3))
    torch.manual_seed(0)
    ((patches,),) = fastloader.DataLoader(dataset, 9000, sampler=[0] * 9000, num_workers=2)
    corners, counts = patches[:, 0, 0].unique(return_counts=True)
    assert corners.tolist() == [0, 1, 2, 5, 6, 7, 10, 11, 12] and (abs(counts - 1000) < 150).all()


@pytest.mark.parametrize(
    ("options", "transform", "lane"),
    [
        ({}, None, "inline"),
        ({"num_workers": 1}, None, "native"),
        ({"num_workers": 3, "worker_mode": "thread"}, None, "thread"),
        ({"num_workers": 3}, tuple, "process"),
    ],
)
def test_random_windows_are_the_same_in_every_lane(tmp_path, options, transform, lane):
    expected, _ = two_epochs(volumes(tmp_path), num_workers=2)
    batches, stats = two_epochs(Subset(volumes(tmp_path, transform), range(3)), **options)
    assert stats.lane == lane
    assert_same_batch(batches, expected)


def test_an_array_that_is_not_native_gets_the_same_windows(tmp_path):
    values = numbered(3, 20, 20)
    both = [ArrayDataset(each, random_window=(3, 3)) for each in (values, Sliceable(values))]
    assert_same_batch(*(two_epochs(dataset, num_workers=2)[0] for dataset in both))


@pytest.mark.parametrize("chunk_order", [False, True])
@pytest.mark.parametrize("workers", [0, 3])
def test_random_windows_after_a_resume(tmp_path, workers, chunk_order):
    array = fastloader.open(write_chunked(tmp_path / "a.h5", numbered(40, 30, 30), 4))

    def make(workers):
        dataset = ArrayDataset(array, steps={0: [-1, 0]}, pad="edge", random_window=(3, 3))
        order = {"sampler": fastloader.ChunkShuffleSampler(dataset)} if chunk_order else {}
        return fastloader.DataLoader(dataset, 4, not chunk_order, num_workers=workers, **order)

    with make(2) as loader, make(workers) as resumed:
        batches = iter(loader)
        next(batches), next(batches), next(batches)
        state = loader.state_dict()
        rest = list(batches)
        resumed.load_state_dict(state)
        assert_same_batch(list(resumed), rest)


def test_outside_the_loader_windows_follow_torchs_generator():
    dataset, patches = ArrayDataset(numbered(1, 1000), random_window=4), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        patches.append([dataset[0][0].tolist() for _ in range(2)])
    assert patches[0] == patches[1] != patches[2] and patches[0][0] != patches[0][1]


def test_a_concatenation_of_windows_and_whole_samples_says_why_it_is_not_native():
    members = [ArrayDataset(numbered(2, 9), random_window=4), ArrayDataset(numbered(2, 4))]
    _, stats = two_epochs(ConcatDataset(members), num_workers=2)
    assert stats.lane == "process" and "only some" in str(stats)
