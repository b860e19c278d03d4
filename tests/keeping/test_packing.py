"""What is taken from the shelf against what was put there, on seeded random arrays."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from loader_kit import describe
from PIL import Image

from fastloader.contract.declined import Declined
from fastloader.shortcuts.keeping.comparing import first_difference
from fastloader.shortcuts.keeping.packing import pack, unpack

DTYPES = ["?", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]
ODD_FLOATS = [0.0, -0.0, np.nan, np.inf, 1e-42, 32767 / 32768, -1.0, 1.0]


def copy_of(value):
    entry = bytearray(b"".join(pack(value).parts))
    copy = unpack(memoryview(entry))
    entry[:] = bytes(len(entry))  # Nothing may be a view of it.
    return copy


def random_array(rng, dtypes):
    dtype, shape = np.dtype(rng.choice(dtypes)), rng.choice([1, 2, 3, 7, 40, 90], rng.integers(4))
    kinds = rng.choice([1, 5, 256, 257, 60_000])
    values = rng.integers(-30_000, 30_000, kinds) / rng.choice([1, 32768, 255])
    if dtype.kind == "f" and rng.random() < 0.3:
        values[: len(ODD_FLOATS)] = ODD_FLOATS[:kinds]
    with np.errstate(all="ignore"):
        return np.asarray(rng.choice(values, shape)).astype(dtype)


def random_view(rng, array, steps):
    array = array.transpose(rng.permutation(array.ndim))
    return array[(*(slice(None, None, rng.choice(steps)) for _ in range(array.ndim)), ...)]


@pytest.mark.parametrize("seed", range(4))
def test_arrays_keep_their_bits_and_strides(seed):
    rng = np.random.default_rng(seed)
    for _ in range(150):
        array = random_array(
            rng, [*DTYPES, ">f4", ">i8", "U3", "S8", "M8[s]", "f4,i4"][: 12 + seed]
        )
        array = random_view(rng, array, [1, 1, 1, -1, 2])
        array.flags.writeable = rng.random() < 0.8
        copy = copy_of(array)
        assert describe(copy) == describe(array)
        assert copy.strides == array.strides or array.flags.c_contiguous or 1 in array.shape


@pytest.mark.parametrize("seed", range(4))
def test_so_do_tensors(seed):
    rng = np.random.default_rng(seed)
    for _ in range(150):
        tensor = torch.from_numpy(random_view(rng, random_array(rng, DTYPES), [1, 1, 1, 2]))
        tensor = tensor.view(torch.bfloat16) if tensor.dtype is torch.int16 and seed else tensor
        tensor = tensor.expand(2, *tensor.shape) if rng.random() < 0.1 else tensor
        copy = copy_of(tensor)
        assert describe(copy) == describe(tensor)
        assert copy.stride() == tensor.stride() or 1 in tensor.shape


PIXELS = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (3, 64, 64), "u1"))
NORMALISED = (PIXELS / 255 - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / 0.22
SOUND = np.random.default_rng(0).integers(-30_000, 30_000, 20_000)


@pytest.mark.parametrize(
    ("value", "each_bytes"),
    [
        (NORMALISED, 1),
        (NORMALISED.permute(1, 2, 0).contiguous().permute(2, 0, 1), 1),
        (NORMALISED.permute(1, 2, 0).numpy().astype("f8", order="C"), 1),
        ((PIXELS % 21).long(), 1),
        (SOUND / 32768, 2),
        ((SOUND / 32768).astype("f4"), 2),
        (SOUND.astype("f8"), 2),
        ((SOUND / 7).astype("f4").astype("f8"), 4),
        (torch.rand(10, 1000, 50)[:, :100], 4),
    ],
)
def test_the_form_is_the_smallest(value, each_bytes):
    assert 0 < pack(value).size_bytes - np.prod(value.shape) * each_bytes < 7000
    assert describe(copy_of(value)) == describe(value)


def test_views_share_memory_as_they_did():
    whole = torch.arange(3000.0)
    first, second, array, same = copy_of((whole[:-1], whole[1:], whole.numpy()[::2], whole))
    first += 1
    assert second[0] == 2 and array[1] == 3 and same[-2] == 2999 and same[-1] == 2999
    table = np.arange(1_000_000).reshape(100, -1)
    assert pack((table[:, 0], table[:, 1])).size_bytes < 4000
    with pytest.raises(Declined, match="overlapping"):
        pack((table[:, :2], table[:, 1]))


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Record:
    values: object
    name: str = "a"


Pair = collections.namedtuple("Pair", "left right")


def tagged(tag):
    tensor = NORMALISED.as_subclass(Tagged)
    tensor.tag = tag
    return tensor


def others(number):
    return [
        tagged({"scale": torch.tensor(number)}),
        Record(np.full(3, number)),
        Pair(number, None),
        collections.OrderedDict(a=float(number), b=float("nan")),
        torch.eye(3).mul(number).to_sparse(),
        torch.empty(0, number),
        torch.nn.Parameter(torch.tensor([number * 1.0]), requires_grad=False),
        np.array([{"a": number}, "b"], object),
        np.ma.array([1, number], mask=[1, 0]),
        np.float32(number),
        Image.new("RGB", (40, 30), (number, 2, 3)),
        {"a": 1, "b": 2} if number == 1 else {"b": 2, "a": 1},
        {f"key{number}": 1},
    ]


@pytest.mark.parametrize("place", range(len(others(1))))
def test_other_objects_keep_their_type_and_are_told_apart(place):
    value, other = others(1)[place], others(2)[place]
    assert type(copy := copy_of(value)) is type(value)
    assert first_difference(copy, copy_of(value)) is None
    assert first_difference({"at": [copy]}, {"at": [copy_of(other)]}).startswith("['at'][0]")


def test_a_subclass_of_tensor_is_small_too():
    assert pack(tagged("a")).size_bytes < NORMALISED.nbytes / 3 and copy_of(tagged("a")).tag == "a"


def test_a_tensor_that_needs_gradients_is_refused():
    with pytest.raises(Declined, match="gradients"):
        pack(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_tensors_are_compared_as_they_are(layout):
    def edges(weight):
        ends, weights = [[0, 5], [5, 0]], [1.0, weight]
        return torch.sparse_coo_tensor(ends, weights, (1 << 20,) * 2).to_sparse(layout=layout)

    assert first_difference(copy_of(edges(2)), copy_of(edges(2))) is None
    assert first_difference(copy_of(edges(2)), copy_of(edges(3))) is not None


def test_the_order_in_which_a_tokenizer_lists_a_pair_is_no_difference():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("a", 0), ("b", 1))
    first, *others, swapped = map(tokenizer.encode, "a" * 20 + "b", "b" * 20 + "a")
    assert all(first_difference(copy_of(first), copy_of(it)) is None for it in others)
    assert first_difference(copy_of(first), copy_of(swapped)) is not None


class Clip(np.ndarray):
    rate = 16_000


def test_an_array_whose_pickle_would_lose_its_attributes_is_refused():
    clip = np.zeros(4).view(Clip)
    assert type(copy_of(clip)) is Clip
    clip.rate = 8000
    with pytest.raises(Declined, match="attributes of a Clip"):
        pack(clip)


@pytest.mark.parametrize("kind", [set, frozenset])
def test_so_is_a_set_since_its_order_may_change(kind):
    with pytest.raises(Declined, match="another order"):
        pack({"labels": [kind([8, 0])]})
