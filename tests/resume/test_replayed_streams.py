"""A stream that resumes by reading and skipping must give the same batches again."""

import random

import numpy as np
import pytest
import torch
from resume_kit import through_a_file
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from fastloader import DataLoader

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*has no state_dict", "error:The DataLoader's saved position"
)
LENGTH = 64
FORMS = {
    "number": lambda index: index,
    "floats": lambda index: (torch.full((3000,), index / 1), 0),
    "text": lambda index: {"name": str(index)},
}


class Stream(IterableDataset):
    def __init__(self, shuffle, form=FORMS["number"]):
        self.shuffle, self.form = shuffle, form

    def order(self):
        info = get_worker_info()
        order = list(range(info.id, LENGTH, info.num_workers) if info else range(LENGTH))
        self.shuffle(order)
        return order

    def __iter__(self):
        return map(self.form, self.order())


class Costly(Stream):
    """Its state leaves out the generator that shuffles it."""

    def state_dict(self):
        return {"buffer": torch.zeros(1 << 16)}

    def load_state_dict(self, state):
        pass


def from_entropy(order):
    np.random.default_rng().shuffle(order)


def resumed(dataset, received=5, batch_size=4, **options):
    first, second = (DataLoader(dataset, batch_size, **options) for _ in range(2))
    batches = iter(first)
    before = [next(batches) for _ in range(received)]
    second.load_state_dict(through_a_file(first.state_dict()))
    return before, second


def joined(batches):
    return sorted(torch.cat(list(batches)).tolist())


@pytest.mark.parametrize(
    ("kind", "form", "options"),
    [
        *((Stream, form, {}) for form in FORMS),
        (Stream, "number", {"device": "meta"}),
        (Stream, "number", {"num_workers": 2}),
        (Stream, "floats", {"num_workers": 2, "persistent_workers": True}),
        (Costly, "number", {"num_workers": 2}),
    ],
    ids=str,
)
def test_a_stream_that_shuffles_from_entropy_does_not_fit(kind, form, options):
    _, loader = resumed(kind(from_entropy, FORMS[form]), **options)
    with pytest.warns(UserWarning, match="starts a new epoch: the stream does not repeat"):
        assert len(list(loader)) == LENGTH / 4


class Numbered(Stream):
    def __iter__(self):
        return ((index / 1, f"shard {at // 8}", at // 8) for at, index in enumerate(self.order()))


@pytest.mark.needs("PIL", "pandas")
@pytest.mark.parametrize("form", ["long lists", "images", "tables", "floats of numbered shards"])
def test_whatever_its_batches_are(form):
    import pandas
    from PIL import Image

    dataset, collate_fn = {
        "long lists": (Stream(from_entropy, lambda i: {"a": [i] * 512, "z": [0] * 512}), None),
        "images": (Stream(from_entropy, lambda i: Image.new("L", (4, 4), i)), list),
        "tables": (Stream(from_entropy, lambda i: pandas.DataFrame([i / 1])), pandas.concat),
        "floats of numbered shards": (Numbered(from_entropy), None),
    }[form]
    _, loader = resumed(dataset, collate_fn=collate_fn)
    with pytest.warns(UserWarning, match="the stream does not repeat"):
        assert len(list(loader)) == LENGTH / 4
    dataset.shuffle = list.reverse
    assert len(list(resumed(dataset, collate_fn=collate_fn)[1])) == LENGTH / 4 - 5


@pytest.mark.parametrize("kind", [Stream, Costly])
@pytest.mark.parametrize("in_order", [True, False])
def test_one_that_shuffles_from_its_workers_seed_goes_on(kind, in_order):
    before, loader = resumed(kind(random.shuffle), num_workers=2, in_order=in_order)
    assert joined([*before, *loader]) == [*range(LENGTH)]


def test_noise_beside_a_label_is_no_other_order():
    before, loader = resumed(Stream(list.sort, lambda index: (torch.rand(2), index)), 40, 1)
    assert joined(labels for _, labels in [*before, *loader]) == [*range(LENGTH)]


class Drawing(Stream):
    def __iter__(self):
        left = self.order()
        while left:
            yield left.pop(random.randrange(len(left)))


def test_what_collate_fn_draws_is_drawn_again():
    def collate(samples):
        random.random()
        return default_collate(samples)

    before, loader = resumed(Drawing(list.sort), num_workers=1, collate_fn=collate)
    assert joined([*before, *loader]) == [*range(LENGTH)]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_that_the_loop_passed_over_is_passed_over_again(workers):
    dataset = Stream(list.sort, lambda index: index + 0 // (index - 2))
    first, second = (DataLoader(dataset, None, num_workers=workers) for _ in range(2))
    batches = iter(first)
    next(batches), next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches) == [*range(4, LENGTH)]


@pytest.mark.filterwarnings("ignore:.*(Sparse invariant|nested tensors)")
def test_marking_takes_any_batch_and_leaves_it_as_it_was():
    def batch(index):
        odd = [torch.eye(2).to_sparse(), torch.nested.nested_tensor([torch.ones(1)]), 10**5000]
        odd += [torch.ones(1, dtype=torch.cfloat).conj(), torch.empty(0), np.array([{}]), "\ud800"]
        return torch.ones(2, 3, dtype=torch.bfloat16), {1: None, "a": odd}, random, np.int8(1)

    first = next(iter(DataLoader(Stream(list.sort, batch), None, collate_fn=lambda it: it)))
    assert first[0].resize_(100).shape == (100,)
