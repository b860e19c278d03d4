"""Other libraries' insides are used in `compat/` alone, and each use gives way when they change."""

import ast
import json
import re
from pathlib import Path

import pytest
from loader_kit import run_script

PACKAGE = Path(__file__).parents[1] / "fastloader"
GUARDED = {"torch", "lightning", "pytorch_lightning", "keras", "accelerate"}
GUARDED |= {"sys", "os", "atexit", "threading", "multiprocessing", "concurrent", "signal"}
PUBLIC = {"_exit"}


def is_private(name):
    return bool(re.match(r"_[a-zA-Z]", name)) and name not in PUBLIC


def insides_used(tree):
    foreign = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".")
                if parts[0].lstrip("_") in GUARDED:
                    foreign.add(alias.asname or alias.name.partition(".")[0])
                    yield from filter(is_private, parts)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_foreign = ast.unparse(node).partition(".")[0] in foreign
            is_patch = isinstance(node.ctx, ast.Store)
            is_frame = node.attr in ("f_back", "f_locals", "f_globals", "f_code", "currentframe")
            if is_frame or (is_foreign and (is_private(node.attr) or is_patch)):
                yield ast.unparse(node)


def test_no_other_package_uses_them():
    found = {path: [*insides_used(ast.parse(path.read_text()))] for path in PACKAGE.rglob("*.py")}
    assert {path.parent.name for path, names in found.items() if names} == {"compat"}, {
        path.name: names for path, names in found.items() if names and path.parent.name != "compat"
    }


# Each case changes a library, and only then imports fastloader.
ANOTHER_VERSION = """
    import json, multiprocessing.process, multiprocessing.util, os, sys, warnings
    import concurrent.futures.thread, inspect, textwrap, torch
    from torch.utils.data import DistributedSampler, IterableDataset, dataloader, get_worker_info
    from torch.utils.data._utils import collate, worker

    multiprocessing.set_start_method("fork")

    def rewrite(owner, name, old, new):
        function = getattr(owner, name)
        source = textwrap.dedent(inspect.getsource(function))
        assert old in source
        exec(source.replace(old, new), function.__globals__, names := {})
        function.__code__ = names[name].__code__

    def rename_worker_info():
        worker._info = None
        rewrite(worker, "get_worker_info", "return _worker_info", "return _info")
        rewrite(worker, "_worker_loop", "_worker_info", "_info")

    def rename_base_seed():
        rewrite(dataloader._BaseDataLoaderIter, "__init__", "self._base_seed", "self._seed")
        kind = dataloader._MultiProcessingDataLoaderIter
        kind._base_seed = property(lambda self: self._seed)

    def rename_the_hook():
        kind = dataloader.DataLoader
        kind._make_iterator = kind._get_iterator
        del kind._get_iterator
        rewrite(kind, "__iter__", "_get_iterator", "_make_iterator")

    def rename_a_collate_rule():
        del collate.collate_tensor_fn

    def shuffle_large_sizes_otherwise():
        randperm = torch.randperm
        torch.randperm = lambda n, **options: randperm(n, **options).flip([0] * (n > 10_000))

    def shard_otherwise():
        rewrite(DistributedSampler, "__iter__", "self.seed + self.epoch", "self.seed - self.epoch")

    def rename_a_part_of_multiprocessing():
        del multiprocessing.context.set_spawning_popen

    def change_the_bootstrap():
        kind = multiprocessing.process.BaseProcess
        bootstrap = kind._bootstrap
        kind._bootstrap = lambda self, **options: bootstrap(self, **options)

    def change_the_executor():
        rewrite(concurrent.futures.thread.ThreadPoolExecutor, "__init__", "_idle_semaphore",
        "_idle")

    class Stream(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            return (index + torch.rand(()) for index in range(info.id, 6, info.num_workers))

    def batches(kind):
        torch.manual_seed(0)
        (sampler := DistributedSampler(range(20_000), 2, 1)).set_epoch(1)
        loaders = [
            kind(range(20_000), 5000, shuffle=True),
            kind(range(20_000), 5000, sampler=sampler),
            kind(Stream(), 2, num_workers=2),
        ]
        return [[batch.tolist() for batch in each] for each in loaders * 2], loaders[-1]

    for name in sys.stdin.read().split():
        if os.fork() == 0:
            globals()[name]()
            import fastloader
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                ours, loader = batches(fastloader.DataLoader)
            texts = [str(it.message) for it in caught if "fastloader expects" in str(it.message)]
            is_same = ours == batches(torch.utils.data.DataLoader)[0]
            print(json.dumps([name, is_same, texts, loader.stats().lane]), flush=True)
            os._exit(0)
        os.wait()
"""
CHANGES = {
    "rename_worker_info": ("does not return _worker_info", "torch"),
    "rename_base_seed": ("_base_seed", "torch"),
    "rename_the_hook": ("no _get_iterator", "torch"),
    "rename_a_collate_rule": ("no collate_tensor_fn", "torch"),
    "shuffle_large_sizes_otherwise": ("randperm(20000)", "process"),
    "shard_otherwise": ("DistributedSampler gives another order", "process"),
    "rename_a_part_of_multiprocessing": ("no set_spawning_popen", "torch"),
    "change_the_bootstrap": ("forked from the training thread", "process"),
    "change_the_executor": ("no _idle_semaphore", "process"),
}


@pytest.mark.slow
def test_each_change_gives_torchs_batches_and_one_warning(tmp_path):
    (names := tmp_path / "names").write_text(" ".join(CHANGES))
    with names.open() as given:
        rows = [*map(json.loads, run_script(tmp_path, ANOTHER_VERSION, stdin=given).splitlines())]
    assert [row[0] for row in rows] == [*CHANGES]
    for name, is_same, texts, lane in rows:
        words, expected_lane = CHANGES[name]
        assert is_same and lane == expected_lane, name
        assert len(texts) == 1 and words in texts[0], (name, texts)


@pytest.mark.filterwarnings("ignore:.*DataPipe")
def test_a_pass_that_torch_ran_is_not_resumed_in_silence():
    from torch.utils.data.datapipes.iter import IterableWrapper

    import fastloader

    loader = fastloader.DataLoader(IterableWrapper(range(4)))
    next(iter(loader))
    with pytest.warns(UserWarning, match="starts a new epoch: torch's iterator ran the pass"):
        loader.load_state_dict(loader.state_dict())
