"""A pickle names none of our private modules, and says which format it has."""

import copy
import importlib
import inspect
import io
import pickle
import pickletools
import pkgutil

import numpy as np
import pytest
import torch
from loopback_server import Server
from released_cases import FILES, ROWS, OwnConvert, cases, later_cases, other_cases

import fastloader
from fastloader.contract import pickles
from fastloader.contract.reader import Reader
from fastloader.readers.formats.part import Part
from fastloader.readers.formats.record_file import RecordFile
from fastloader.readers.storage.stores import Store

NEVER_PICKLED = {"OpenDatasetPart", "LibraryArray"}


def private_names(value):
    operations = pickletools.genops(pickle.dumps(value, 3))
    names = {name for opcode, name, _ in operations if opcode.name == "GLOBAL"}
    return {name for name in names if name.startswith("fastloader.")}


@pytest.fixture(scope="module")
def every(tmp_path_factory):
    server = Server(FILES)
    found = cases(server.url, tmp_path_factory.mktemp("staging")) | later_cases()
    found |= other_cases(server.url)
    names = found.pop("public names").values()
    found["functions"] = [it for it in names if not isinstance(it, type)]
    found["view maker"] = fastloader.open(ROWS).view
    yield found
    server.close()


def test_no_pickle_names_a_private_module(every):
    for name in ("hdf5", "mds", "files", "stack"):
        every[name][0]  # Reading fills what an object keeps.
    assert {name: found for name, it in every.items() if (found := private_names(it))} == {}


def test_nor_does_one_of_a_labelled_array():
    labelled = pytest.importorskip("xarray").DataArray(ROWS, dims=("time", "level"))
    assert private_names(fastloader.open(labelled)) == set()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_and_copy_keeps_the_type(every, protocol):
    for value in every.values():
        loaded = pickle.loads(pickle.dumps(value, protocol))
        assert {*map(type, (loaded, copy.copy(value), copy.deepcopy(value)))} == {type(value)}


def test_a_dataset_that_refers_to_itself_goes_through_torch_save():
    dataset = fastloader.ArrayDataset(FILES / "a.npy")
    dataset.loader = fastloader.DataLoader(dataset, len(ROWS))
    torch.save(dataset, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for same in (loaded, copy.deepcopy(dataset)):
        assert same.loader.dataset is same is not dataset
        np.testing.assert_array_equal(next(iter(same.loader))[0], ROWS)


@pytest.mark.parametrize("kind", [fastloader.Convert, OwnConvert, fastloader.PackedList])
def test_a_later_format_is_refused(kind, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickles, "VERSION", pickles.VERSION + 1)
        data = pickle.dumps(kind())
    with pytest.raises(ValueError, match=r"a later fastloader.*upgrade"):
        pickle.loads(data)


def test_every_stored_name_is_found_where_it_lives_and_where_it_lived():
    for name in pickles.PLACES:
        found, places = pickles.find(name), pickles.places_of(name)
        assert (found.__module__, found.__qualname__) in (places[0], ("fastloader", name))
        for module, attribute in places:
            assert getattr(importlib.import_module(module), attribute) is found


def test_every_kind_of_reader_part_and_store_has_a_stored_name():
    for module in pkgutil.iter_modules(fastloader.readers.formats.__path__):
        importlib.import_module(f"fastloader.readers.formats.{module.name}")
    stored, kinds = {*map(pickles.find, pickles.PLACES)}, [Reader, Part, RecordFile, Store]
    for kind in kinds:
        kinds += (below := kind.__subclasses__())
        is_real = kind.__module__.startswith("fastloader.") and not below
        assert not is_real or kind in stored or kind.__name__ in NEVER_PICKLED, kind


def test_an_old_path_has_only_what_pickles_need():
    with pytest.raises(ImportError):
        from fastloader.storage.cache import default_cache  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("fastloader.formats.codecs")


@pytest.mark.parametrize("name", fastloader.__all__)
def test_a_public_name_shows_its_source(name):
    source = inspect.getsource(getattr(fastloader, name))
    assert f"class {name}" in source or f"def {name}" in source


class Slotted(fastloader.DataLoader):
    __slots__ = ("epoch",)


class Restoring:
    def __setstate__(self, state):
        vars(self).update(state, epoch=3)


class MixedIn(fastloader.DataLoader, Restoring):
    pass


@pytest.mark.parametrize(("kind", "epoch"), [(Slotted, 3), (MixedIn, 0)])
def test_a_loaders_subclass_is_restored_in_its_own_way(kind, epoch):
    loader = kind([1, 2])
    loader.epoch = epoch
    for same in (pickle.loads(pickle.dumps(loader)), copy.copy(loader), copy.deepcopy(loader)):
        assert (same.epoch, list(same)) == (3, [1, 2])


@pytest.mark.parametrize(
    "place", ["sampling.sharing Room", "formats.zarr ZarrObjectPart", "formats.meaning Meaning"]
)
def test_a_name_that_was_pickled_between_releases_is_found(place):
    module, name = place.split()
    assert pickle.loads(f"cfastloader.{module}\n{name}\n.".encode()) is pickles.find(name)
