"""When the native lane gives way, it shows. And what it makes of wrapped datasets."""

import warnings

import numpy as np
import pandas
import pytest
from array_cases import assert_loads_like, numbered, write_chunked
from loader_kit import run_script
from torch.utils.data import ConcatDataset, Subset

import fastloader
from fastloader import ArrayDataset, DataLoader


@pytest.mark.posix
def test_batches_that_python_had_to_read_are_counted_with_their_cause(tmp_path):
    path = write_chunked(tmp_path / "a.h5", numbered(40, 2), 4)
    with DataLoader(ArrayDataset(path), 4, num_workers=1, prefetch_factor=1) as loader:
        batches = iter(loader)
        next(batches)
        write_chunked(tmp_path / "b.h5", -numbered(40, 2), 4).replace(path)
        with pytest.warns(UserWarning, match="not be read natively.*a.h5.*changed") as caught:
            *_, (last,) = batches
        assert last[-1].tolist() == [-78, -79] and len(caught) == 1
        count = sum(loader.stats().native_fallbacks.values())
        assert count >= 8 and all("a.h5" in cause for cause in loader.stats().native_fallbacks)
        list(loader)  # The next pass is planned anew.
        assert sum(loader.stats().native_fallbacks.values()) == count


def test_an_error_that_the_user_gets_is_no_fallback():
    loader = DataLoader(ArrayDataset(numbered(4)), 2, sampler=[0, 9], num_workers=1)
    with warnings.catch_warnings(record=True) as caught, pytest.raises(IndexError):
        list(loader)
    assert not caught and loader.stats().native_fallbacks == {}


def test_a_missing_codec_library_is_named_once(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=numbered(4))
    source = f"""
        import warnings, fastloader
        fastloader._core.load_libdeflate = lambda library: False
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            arrays = [fastloader.open({str(tmp_path / "a.npz")!r}) for _ in range(2)]
        loader = fastloader.DataLoader(fastloader.ArrayDataset(arrays[0]), 4, num_workers=1)
        if __name__ == "__main__":
            assert next(iter(loader))[0].tolist() == [0, 1, 2, 3] and not arrays[0].native
            assert "no native deflate decoder" in loader.stats().lane_detail
        (warning,) = caught
        assert "pip install deflate" in str(warning.message)
    """
    run_script(tmp_path, source)


def test_a_subset_looks_its_indices_up_as_torch_does():
    by_label = pandas.Series([5, 1, 3], index=[2, 0, 1])
    rows = numbered(6)
    nest = ConcatDataset([Subset(ArrayDataset(rows), by_label), ArrayDataset(rows + 10)])
    assert_loads_like(nest, [nest[index] for index in range(len(nest))], "native")


def test_a_wrapper_that_changes_samples_is_not_seen_through():
    class Negated(Subset):
        def __getitem__(self, index):
            return (-super().__getitem__(index)[0],)

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    nest = ConcatDataset([Negated(ArrayDataset(numbered(6)), [4, 2])])
    with fastloader.DataLoader(nest, 2, num_workers=1) as loader:
        assert next(iter(loader))[0].tolist() == [-4, -2]
        assert "Negated overrides __getitem__" in loader.stats().lane_detail
