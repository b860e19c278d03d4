"""ChunkShuffleSampler when nobody calls set_epoch."""

import itertools
import json
import pickle

import pytest
from loader_kit import StockLoader
from sampler_cases import write_rows

import fastloader
from fastloader import ChunkShuffleSampler, DataLoader

ROWS = 96


@pytest.fixture(params=[8, ROWS], ids=["many chunks", "one chunk"])
def make(request, tmp_path):
    dataset = fastloader.ArrayDataset(write_rows(tmp_path / "a.h5", request.param, ROWS))

    def make(rank=0, ranks=1, kind=DataLoader, **options):
        sampler = ChunkShuffleSampler(dataset, buffer_chunks=1, num_replicas=ranks, rank=rank)
        return kind(dataset, 4, sampler=sampler, **options)

    return make


def take(batches, count=None):
    return tuple(i for (rows,) in itertools.islice(batches, count) for i in rows[:, 0].tolist())


def state_of(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("kind", [DataLoader, StockLoader])
def test_passes_follow_the_epochs_until_somebody_sets_one(make, kind):
    loader, steered = make(kind=kind), make()
    for epoch in range(3):
        steered.sampler.set_epoch(epoch)
        assert take(loader) == take(steered) == take(steered)
    assert len({take(loader, 1) for _ in range(3)}) == 3
    loader.sampler.set_epoch(2)
    assert take(loader) == take(steered)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batches_alone", [0, 1, 3, None])
def test_ranks_cover_the_data_whatever_one_of_them_has_read_alone(make, workers, batches_alone):
    loaders = [make(rank, 3, num_workers=workers) for rank in range(3)]
    take(iter(loaders[1]), batches_alone)
    passes = [[take(loader) for loader in loaders] for _ in range(3)]
    assert all(sorted(sum(shares, ())) == [*range(ROWS)] for shares in passes)
    assert len({*itertools.chain(*passes)}) == 9


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("received", [0, 1, 5, None])
def test_the_state_of_a_rank_that_peeked_continues_every_rank(make, workers, ranks, received):
    loaders = [make(rank, ranks, num_workers=workers) for rank in range(ranks)]
    take(loaders[0], 1)
    for loader in loaders:
        take(loader), take(loader, 2)
    running = [iter(loader) for loader in loaders]
    for batches in running:
        take(batches, received)
    state = state_of(loaders[0])
    for rank, (loader, batches) in enumerate(zip(loaders, running, strict=True)):
        (resumed := make(rank, ranks)).load_state_dict(state)
        assert received is None or take(resumed) == take(batches)
        assert take(resumed) == take(loader)


def test_a_later_pass_is_divided_anew_among_other_ranks(make):
    loaders = [make(rank, 2) for rank in range(2)]
    seen = [take(loader) and take(loader, 5) for loader in loaders]
    for rank in range(4):
        (resumed := make(rank, 4)).load_state_dict(state_of(loaders[0]))
        seen.append(take(resumed))
    assert sorted(sum(seen, ())) == [*range(ROWS)]


def test_a_look_in_mid_pass_does_not_move_its_checkpoint(make):
    batches = iter(loader := make())
    take(batches, 2), take(loader, 1), take(batches, 1)
    (resumed := make()).load_state_dict(state_of(loader))
    assert take(resumed) == take(batches)


def test_a_pickle_goes_on_where_its_sampler_was(make):
    list(sampler := make().sampler)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)


def test_one_peek_after_another_moves_on_also_on_several_ranks(make):
    loader = make(0, 2)
    assert len({take(loader, 1) for _ in range(4)}) == 3
