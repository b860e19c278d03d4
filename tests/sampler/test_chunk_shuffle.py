import itertools
import pickle
import random
from collections import Counter

import h5py
import numpy as np
import pytest
import torch
from loader_kit import peak_bytes, read_counters
from torch.utils.data import ConcatDataset, DistributedSampler, Subset, random_split

import fastloader
from fastloader import ArrayDataset, Cache, ChunkShuffleSampler, DataLoader


def chunked(folder, size, chunk, *, width=1, cache=None, name="a.h5", written=True):
    """Row i holds i."""
    with h5py.File(folder / name, "w") as file:
        rows = file.create_dataset("x", (size, width), "i8", chunks=(chunk, width), compression=1)
        if written:
            rows[:] = np.arange(size).repeat(width).reshape(size, width)
    return fastloader.open(folder / name, "x", cache=cache)


def most_live_chunks(chunks):
    """The most that have been begun and not finished at any moment."""
    left, live, most = Counter(chunks), set(), 0
    for chunk in chunks:
        live.add(chunk)
        most = max(most, len(live))
        left[chunk] -= 1
        if not left[chunk]:
            live.remove(chunk)
    return most


def samplers(dataset, ranks, **options):
    return [
        ChunkShuffleSampler(dataset, num_replicas=ranks, rank=r, **options) for r in range(ranks)
    ]


@pytest.mark.parametrize(
    ("size", "chunk", "buffer", "ranks"),
    [
        (1, 1, 1, 1),
        (3, 2, 2, 5),
        (1000, 1, 30, 3),
        (1003, 10, 1, 2),
        (1003, 10, 500, 4),
        (1003, 3, 40, 1),
        (70_001, 7, 100, 1),
        (200_000, 45_000, 2, 1),
    ],
)
def test_each_sample_comes_once_and_few_chunks_are_live(tmp_path, size, chunk, buffer, ranks):
    dataset = ArrayDataset(chunked(tmp_path, size, chunk, written=False))
    shares = [list(sampler) for sampler in samplers(dataset, ranks, buffer_chunks=buffer)]
    assert {len(share) for share in shares} == {-(-size // ranks)}
    assert set().union(*shares) == set(range(size))
    assert all(type(index) is int for index in shares[0])
    assert all(most_live_chunks([i // chunk for i in share]) <= buffer for share in shares)
    entered = sum(len({i // chunk for i in share}) for share in shares)
    assert entered < -(-size // chunk) + ranks


def test_the_order_is_a_function_of_the_seed_and_the_epoch(tmp_path):
    dataset = ArrayDataset(chunked(tmp_path, 500, 10))
    sampler = ChunkShuffleSampler(dataset, buffer_chunks=4)
    assert isinstance(sampler, DistributedSampler)
    generator_state = torch.get_rng_state()
    first = list(sampler)
    sampler.set_epoch(0)
    assert list(sampler) == list(pickle.loads(pickle.dumps(sampler))) == first
    sampler.set_epoch(1)
    next_seed = list(ChunkShuffleSampler(dataset, buffer_chunks=4, seed=1))
    assert len({tuple(order) for order in (first, list(sampler), next_seed)}) == 3
    assert torch.equal(generator_state, torch.get_rng_state())
    # Checkpoints are positions in this order. If it changes, so must the state's version.
    assert first[:6] == [394, 26, 398, 180, 480, 397]


def test_chunks_enter_one_at_a_time_and_both_ends_are_mixed(tmp_path):
    dataset = ArrayDataset(chunked(tmp_path, 100 * 400, 400, written=False))
    chunks = np.array(list(ChunkShuffleSampler(dataset, buffer_chunks=16))) // 400
    entries = np.sort(np.unique(chunks, return_index=True)[1])
    assert np.diff(entries[16:]).min() > 200
    variety = [len(set(batch)) for batch in chunks.reshape(-1, 64).tolist()]
    assert min(variety) >= 11


@pytest.mark.slow
def test_a_buffer_of_every_chunk_is_a_uniform_shuffle(tmp_path):
    sampler = ChunkShuffleSampler(ArrayDataset(chunked(tmp_path, 4, 3)))
    orders = Counter()
    for epoch in range(1200):
        sampler.set_epoch(epoch)
        orders[tuple(sampler)] += 1
    assert len(orders) == 24
    assert 25 < min(orders.values()) <= max(orders.values()) < 80


@pytest.mark.slow
def test_a_billion_samples_take_little_memory(tmp_path):
    rows = chunked(tmp_path, 10**9, 10**5, written=False)
    dataset = ConcatDataset([Subset(ArrayDataset(rows), range(5, 10**9)), range(5)])

    def draw():
        sampler = ChunkShuffleSampler(dataset, buffer_chunks=1000, num_replicas=2, rank=1)
        assert len(set(itertools.islice(sampler, 30_000))) == 30_000
        assert len(sampler) == 5 * 10**8

    assert peak_bytes(draw) < 100 << 20


def test_it_sees_through_subsets_and_concatenations(tmp_path):
    first, second = (ArrayDataset(chunked(tmp_path, 600, 20, name=name)) for name in "ab")
    shuffled, rest = random_split(first, [400, 200], torch.Generator().manual_seed(0))
    nest = ConcatDataset([shuffled, Subset(second, range(7, 590, 3)), Subset(second, []), rest])
    dataset = Subset(nest, torch.arange(-1, -700, -1))
    labels = [(0, i // 20) for i in shuffled.indices] + [(1, i // 20) for i in range(7, 590, 3)]
    labels += [(0, i // 20) for i in rest.indices]
    order = list(ChunkShuffleSampler(dataset, buffer_chunks=3))
    assert sorted(order) == list(range(699))
    assert most_live_chunks([labels[-1 - i] for i in order]) == 3


class Own(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def test_it_finds_the_arrays_of_a_users_class_and_shuffles_other_data_plainly(tmp_path):
    order = list(ChunkShuffleSampler(Own(chunked(tmp_path, 300, 10)), buffer_chunks=2))
    assert most_live_chunks([i // 10 for i in order]) == 2
    order = list(ChunkShuffleSampler(Own(range(300))))
    assert sorted(order) == list(range(300))
    assert most_live_chunks([i // 10 for i in order]) == 30
    assert list(ChunkShuffleSampler([])) == []


@pytest.mark.parametrize("wrap", [ArrayDataset, Own])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
def test_the_default_buffer_decodes_each_chunk_once(tmp_path, wrap, options):
    rows = chunked(tmp_path, 6400, 100, width=256, cache=Cache(16 * 100 * 256 * 8))
    sampler = ChunkShuffleSampler(wrap(rows))
    assert 8 <= sampler.buffer_chunks <= 16
    with DataLoader(sampler.dataset, 8, sampler=sampler, **options) as loader:
        assert len(list(loader)) == 800
    assert read_counters(sampler.dataset)["bytes_decoded"] <= 1.05 * 6400 * 256 * 8


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"buffer_chunks": 0}, ValueError),
        ({"buffer_chunks": 2.0}, TypeError),
        ({"seed": None}, TypeError),
        ({"num_replicas": 0}, ValueError),
        ({"num_replicas": 2, "rank": 2}, ValueError),
        ({"rank": -1}, ValueError),
    ],
)
def test_bad_arguments_are_named(arguments, error):
    with pytest.raises(error, match=list(arguments)[-1]):
        ChunkShuffleSampler(range(4), **arguments)


def take(loader, batches=None):
    return [i for (batch,) in itertools.islice(loader, batches) for i in batch[:, 0].tolist()]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_resumes_exactly_with_the_recorded_buffer(tmp_path, workers):
    def loader(cache):
        dataset = ArrayDataset(fastloader.open(tmp_path / "a.h5", "x", cache=Cache(cache)))
        return DataLoader(dataset, 10, sampler=ChunkShuffleSampler(dataset), num_workers=workers)

    chunked(tmp_path, 1000, 20, width=1024)
    interrupted = loader("1MiB")
    interrupted.sampler.set_epoch(3)
    whole = take(interrupted)
    batches = iter(interrupted)
    assert take(batches, 17) == whole[:170]
    resumed = loader("4MiB")
    resumed.load_state_dict(interrupted.state_dict())
    assert take(resumed) == whole[170:]
    assert sorted(take(resumed)) == list(range(1000))


@pytest.mark.parametrize("seed", range(8))
def test_an_epoch_survives_changes_in_the_number_of_ranks(tmp_path, seed):
    luck = random.Random(seed)
    size = luck.choice([37, 500, 2003])
    dataset = ArrayDataset(chunked(tmp_path, size, luck.choice([1, 6, 30])))
    state, seen, padding = None, Counter(), 0
    for batches in (luck.randrange(4), luck.randrange(12), 1, None):
        ranks, states = luck.randrange(1, 6), []
        padding += ranks - 1
        batch_size = luck.randrange(1, 3) + size // 200
        for sampler in samplers(dataset, ranks, buffer_chunks=luck.randrange(1, 9)):
            loader = DataLoader(dataset, batch_size, sampler=sampler)
            if state is not None:
                loader.load_state_dict(state)
            running = iter(loader)
            got = take(running, batches)
            seen.update(got)
            states.append((len(got), loader.state_dict()))
        assert len({count for count, _ in states}) == 1
        state = luck.choice(states)[1]
        if len(seen) == size:
            break
    assert seen.keys() == set(range(size))
    assert seen.total() - size <= padding


def test_a_position_deep_in_large_chunks_divides_among_other_ranks(tmp_path):
    dataset = ArrayDataset(chunked(tmp_path, 300_000, 50_000, written=False))
    before = samplers(dataset, 2, buffer_chunks=2)
    seen = [i for sampler in before for i in itertools.islice(sampler, 100_001)]
    for sampler in samplers(dataset, 3):
        sampler._resume_from(before[0]._resume_state(100_001))
        seen += sampler
    assert (len(seen), len(set(seen))) == (300_001, 300_000)


def test_a_checkpoint_of_other_data_is_not_used(tmp_path):
    def loader(size, chunk, seed=0):
        dataset = ArrayDataset(chunked(tmp_path, size, chunk, name=f"{size}-{chunk}-{seed}.h5"))
        return DataLoader(dataset, 5, sampler=ChunkShuffleSampler(dataset, seed=seed))

    original = loader(100, 10)
    running = iter(original)
    next(running)
    for other, cause in [(loader(100, 20), "chunks=10"), (loader(100, 10, 1), "seed=0")]:
        with pytest.warns(UserWarning, match=f"starts a new epoch.*{cause}"):
            other.load_state_dict(original.state_dict())
            assert len(take(other)) == 100
