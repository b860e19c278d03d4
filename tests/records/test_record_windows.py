import pickle

import numpy as np
import psutil
import pytest
import torch
from record_writers import EPISODE_COLUMNS, assert_same, episode, write_array_record, write_mds

from fastloader import DataLoader, RecordDataset


@pytest.fixture(scope="module", params=[None, "zstd"])
def episodes(request, tmp_path_factory):
    samples = [episode(number, 20 + number) for number in range(24)]
    folder = tmp_path_factory.mktemp("episodes")
    return write_mds(folder, EPISODE_COLUMNS, samples, compression=request.param, size_limit=30_000)


def starts_in(loader):
    return [int(step) for batch in loader for step in batch["action"][:, 0, 1]]


def test_every_array_column_has_the_same_window(episodes):
    for number, sample in enumerate(RecordDataset(episodes, random_window=5)):
        whole, start = episode(number, 20 + number), int(sample["action"][0, 1])
        window = {name: whole[name][start : start + 5] for name in ("action", "frames")}
        assert_same(sample, window | {"id": number})


def test_every_start_is_about_equally_likely(episodes):
    dataset = RecordDataset(episodes, random_window=17, columns=["action"])
    torch.manual_seed(0)
    counts = np.bincount([int(dataset[0]["action"][0, 1]) for _ in range(1000)])
    assert len(counts) == 4
    assert counts.min() > 200


def test_named_columns_share_a_start_and_the_others_stay_whole(episodes):
    sample = RecordDataset(episodes, random_window={"action": 3})[2]
    assert (len(sample["action"]), len(sample["frames"])) == (3, 22)
    sample = RecordDataset(episodes, random_window={"action": 3, "frames": 21})[2]
    start = int(sample["action"][0, 1])
    assert_same(sample["frames"], episode(2, 22)["frames"][start : start + 21])


def test_windows_follow_the_seed_and_the_epoch_in_every_lane(episodes):
    dataset = RecordDataset(episodes, random_window=4)

    def two_epochs(seed, **options):
        torch.manual_seed(seed)
        with DataLoader(dataset, batch_size=5, **options) as loader:
            return starts_in(loader), starts_in(loader)

    first, second = two_epochs(0)
    assert first != second
    assert two_epochs(1)[0] != first
    for mode in ("auto", "process", "thread"):
        assert two_epochs(0, num_workers=2, worker_mode=mode) == (first, second)
    assert len(set(map(tuple, two_epochs(0, num_workers=1, persistent_workers=True)))) == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_windows_are_the_same_after_a_resume(episodes, workers):
    def new_loader(seed):
        torch.manual_seed(seed)
        return DataLoader(RecordDataset(episodes, random_window=4), 5, True, num_workers=workers)

    interrupted = new_loader(0)
    batches = iter(interrupted)
    next(batches)
    state, rest = interrupted.state_dict(), starts_in(batches)
    resumed = new_loader(1)
    resumed.load_state_dict(state)
    assert starts_in(resumed) == rest


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_windows_are_new_and_reproducible_under_torchs_loader(episodes, options):
    def two_epochs():
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(RecordDataset(episodes, random_window=4), 5, **options)
        return starts_in(loader), starts_in(loader)

    first, second = two_epochs()
    assert first != second
    assert two_epochs() == (first, second)


def test_values_that_are_read_whole_get_the_same_window(tmp_path):
    steps = np.arange(60).reshape(30, 2)
    sample = {
        "plain": steps,
        "fortran": np.asfortranarray(steps),
        "old": pickle.dumps(steps, 2),
        "tensor": torch.from_numpy(steps),
        "listed": steps.tolist(),
        "settings": {"a": 1},
    }
    folder = write_mds(tmp_path, dict.fromkeys(sample, "pkl") | {"listed": "json"}, [sample])
    got = RecordDataset(folder, random_window=4, allow_pickle=True)[0]
    assert (got.pop("settings"), got.pop("listed")) == ({"a": 1}, steps.tolist())
    assert [value.tolist() for value in got.values()] == [got["plain"].tolist()] * 4
    got = RecordDataset(
        folder, columns=["listed", "plain"], random_window={"listed": 4, "plain": 4}
    )[0]
    assert got["listed"] == got["plain"].tolist()


@pytest.mark.parametrize("protocol", [2, 4])
def test_short_and_unequal_records_are_named(tmp_path, protocol):
    def sample(a, b):
        return {"a": np.zeros((a, 2)), "b": pickle.dumps(np.zeros(b), protocol)}

    write_mds(tmp_path, {"a": "ndarray", "b": "pkl"}, [sample(4, 4), sample(3, 3), sample(9, 8)])
    dataset = RecordDataset(tmp_path, random_window=4)
    assert len(dataset[0]["b"]) == 4
    with pytest.raises(ValueError, match=r"record 1 of .*00000.mds.* 3 steps.*random_window of 4"):
        dataset[1]
    with pytest.raises(ValueError, match=r"record 2 of .*differ in length.*'b' has 8"):
        dataset[2]
    with pytest.raises(ValueError, match="shorter than"):
        RecordDataset(tmp_path, random_window={"b": 4})[1]


@pytest.mark.parametrize("options", ["group_size:1,uncompressed", "group_size:4,uncompressed", ""])
def test_array_records_have_windows(tmp_path, options):
    arrays = [np.arange(5000 * n, dtype="f4").reshape(n, 5000) for n in range(8, 14)]
    path = write_array_record(tmp_path / "a", arrays, options)
    dataset = RecordDataset(path, dtype="f4", shape=(-1, 5000), random_window=6)
    for window, whole in zip(dataset, arrays, strict=True):
        start = int(window[0, 0]) // 5000
        assert_same(window, whole[start : start + 6])


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="needs I/O counters")
@pytest.mark.parametrize("kind", ["pkl", "ndarray", "group_size:1", "group_size:8"])
def test_only_the_window_is_read(tmp_path, kind):
    arrays = [np.full((200, 4096), number, np.uint8) for number in range(8)]
    if kind.startswith("group"):
        path = write_array_record(tmp_path / "a", arrays, kind + ",uncompressed")
        dataset = RecordDataset(path, dtype="u1", shape=(200, 4096), random_window=16)
    else:
        write_mds(tmp_path, {"x": kind}, [{"x": array} for array in arrays])
        dataset = RecordDataset(tmp_path, random_window=16)
    before = psutil.Process().io_counters().read_chars
    dataset.__getitems__(range(8))
    assert 1 <= (psutil.Process().io_counters().read_chars - before) / (8 * 16 * 4096) < 1.05
