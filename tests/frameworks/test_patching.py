import copy
import functools
import pickle
import re
import textwrap

import pytest
import torch
from loader_kit import Calls, own_pid, pids_of, run_script, seed_all
from torch.utils.data import DataLoader

import fastloader
from fastloader.epoch.arguments import Options, options_of

STOCK_MEMBERS = dict(vars(DataLoader))


@pytest.fixture
def patched():
    fastloader.patch()
    yield
    fastloader.unpatch()


class Graphs(DataLoader):
    """As in PyG: its own collate_fn, and a wrapper around the iterator."""

    def __init__(self, dataset, batch_size=1, **options):
        options.pop("collate_fn", None)
        super().__init__(dataset, batch_size, collate_fn=tuple, **options)

    def _get_iterator(self):
        return map(list, super()._get_iterator())


class Explicit(DataLoader):
    def __init__(self, dataset):
        DataLoader.__init__(self, dataset, num_workers=1)


def test_importing_patches_nothing():
    assert type(DataLoader([1])) is DataLoader
    assert not hasattr(DataLoader.__init__, "__wrapped__")


def test_any_number_of_calls_is_undone_by_one():
    fastloader.unpatch()
    fastloader.patch()
    fastloader.patch()
    loader = torch.utils.data.DataLoader(Calls(own_pid), num_workers=1)
    fastloader.unpatch()
    assert all(
        vars(DataLoader)[name] is STOCK_MEMBERS[name] for name in ("__init__", "__setattr__")
    )
    assert type(DataLoader([1])) is DataLoader and type(Graphs([1])) is Graphs
    assert pids_of(loader) == pids_of(loader)


def test_a_name_that_was_imported_earlier_is_reached(patched):
    assert type(DataLoader[int]([1])) is fastloader.DataLoader
    assert DataLoader([1], num_workers=1, worker_mode="thread").worker_mode == "thread"
    with pytest.raises(ValueError, match="batch_size"):
        DataLoader([1], batch_size=0)


def test_earlier_loaders_are_still_loaders():
    earlier = DataLoader([1])
    fastloader.patch()
    try:
        assert isinstance(earlier, torch.utils.data.DataLoader) and list(earlier) == [1]
    finally:
        fastloader.unpatch()


def test_subclasses_keep_their_behaviour_and_gain_ours():
    def epochs():
        seed_all(0)
        loader = Graphs(range(7), 2, shuffle=True, num_workers=2)
        return loader, [list(loader), list(loader)]

    _, expected = epochs()
    fastloader.patch()
    try:
        loader, found = epochs()
        explicit = Explicit(Calls(own_pid))
    finally:
        fastloader.unpatch()
    assert found == expected and loader.stats().worker_starts == 1
    assert isinstance(loader, Graphs) and type(loader).__name__ == "Graphs"
    assert pids_of(explicit) == pids_of(explicit)
    for clone in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader)):
        assert type(clone) is type(loader) and len(list(clone)) == clone.stats().batches == 4


@pytest.mark.parametrize("name", [*Options._fields, "cache", "close", "start", "stats"])
def test_a_subclass_may_have_its_own_use_for_a_name_of_ours(name, patched):
    source = f"""
        class Own(DataLoader):
            def __init__(self, dataset, {name}):
                self.{name} = {name}
                super().__init__(dataset, num_workers=1)
                assert self.{name} == {name}
                self.{name} += "!"

        class Dynamic(DataLoader):
            def __init__(self, dataset, **settings):
                vars(self).update(settings)
                super().__init__(dataset, num_workers=1)
    """
    exec(textwrap.dedent(source), names := {"DataLoader": DataLoader})
    own, dynamic = (names[it](Calls(own_pid), **{name: "mine"}) for it in ("Own", "Dynamic"))
    assert (getattr(own, name), getattr(dynamic, name)) == ("mine!", "mine")
    for loader in (own, dynamic, type(own)(Calls(own_pid), "mine")):
        assert pids_of(loader) == pids_of(loader)
        assert fastloader.DataLoader.stats(loader).lane == "process"


def test_such_a_subclass_still_takes_the_option_that_it_passes_on(patched):
    class Moving(DataLoader):
        def __init__(self, dataset, **options):
            super().__init__(dataset, num_workers=1, **options)
            self.worker_mode = "mine"

    loader = Moving([1], worker_mode="thread")
    loader.max_restarts = 2
    assert (list(loader), loader.worker_mode, loader.stats().lane) == ([1], "mine", "thread")
    assert options_of(loader).max_restarts == 2


def test_a_subclass_with_its_own_session_is_left_to_torch(patched):
    class Fetching(DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset)
            self._session = "mine"

    with pytest.warns(UserWarning, match="Fetching to torch.*'_session'"):
        loader = Fetching([1])
    assert (type(loader), loader._session, list(loader)) == (Fetching, "mine", [1])


def test_a_subclass_that_names_torchs_constructor_can_be_built_again(patched):
    again = type(Explicit([1]))(Calls(own_pid))
    assert pids_of(again) == pids_of(again)


def test_it_can_be_undone_under_another_librarys_wrapper(patched):
    ours = DataLoader.__init__
    DataLoader.__init__ = functools.wraps(ours)(lambda *args, **kwargs: ours(*args, **kwargs))
    try:
        fastloader.unpatch()
        assert type(DataLoader([1])) is DataLoader
        fastloader.patch()
        assert type(DataLoader([1])) is fastloader.DataLoader
    finally:
        DataLoader.__init__ = ours


@pytest.mark.slow
@pytest.mark.needs("accelerate")
def test_accelerate_may_be_imported_after_the_loader_is_made(tmp_path):
    script = """
        import torch, fastloader

        stock = torch.utils.data.DataLoader.__init__
        loader = fastloader.DataLoader(range(4), 2, max_restarts=3)
        assert torch.utils.data.DataLoader.__init__ is stock
        from accelerate import Accelerator

        before = torch.utils.data.DataLoader.__init__
        fastloader.unpatch()
        prepared = Accelerator(cpu=True).prepare(loader)
        assert torch.utils.data.DataLoader.__init__ is before  # Reading the loader did nothing.
        assert type(torch.utils.data.DataLoader([1])) is torch.utils.data.DataLoader
        print(prepared.base_dataloader.max_restarts, len(list(prepared)))
    """
    assert run_script(tmp_path, script, fresh=True).split() == ["3", "2"]


@pytest.mark.slow
def test_a_program_without_a_framework_enters_none_of_their_modules(tmp_path):
    script = """
        import os, sys, fastloader

        loader, entered = fastloader.DataLoader(range(4), 2, num_workers=1), set()
        list(loader)
        sys.setprofile(lambda frame, *_: entered.add(os.path.basename(frame.f_code.co_filename)))
        list(loader), loader.load_state_dict(loader.state_dict())
        sys.setprofile(None)
        print(*entered)
    """
    entered = run_script(tmp_path, script, fresh=True)
    assert "choice.py" in entered and not re.search("lightning|keras|accelerate", entered)
