"""Hugging Face's datasets and collators give torch's batches, by the shortcut where it applies."""

import copy
import functools
import os
import random
import runpy
import sys
import warnings
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import text_kit as kit
import torch
import transformers
from datasets.formatting import PythonFormatter
from loader_kit import LOADERS, SPAWN, StockLoader, describe, same_as_torch, seed_all
from torch.utils.data import ConcatDataset, Subset, default_collate
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithPadding,
)
from transformers.trainer_utils import RemoveColumnsCollator

import fastloader
from fastloader.shortcuts import decision
from fastloader.shortcuts.hugging_face import checks, formats, rows, streams

pytestmark = pytest.mark.imports("datasets", "transformers")

ROUNDS = int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))
INTEGERS = [pa.int8(), pa.uint8(), pa.int16(), pa.uint16(), pa.int32(), pa.uint32(), pa.int64()]
REALS = [pa.float32(), pa.float64()]
STREAMS_ARROW = int(datasets.__version__.partition(".")[0]) >= 5
OWN_COLLATOR = "used in part: the collator unchanged runs as it is written"


@pytest.fixture(autouse=True)
def never_switched_off(monkeypatch):
    if hasattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN"):
        monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)
    yield
    was_off = dict(decision.switched_off)
    decision.switched_off.clear()
    assert not was_off


def verdict(loader):
    with loader:
        return loader.stats().shortcuts["datasets"]


def outcomes(loader, after_each=lambda: None):
    """Each batch or error of a pass, with the warnings that came with it."""
    batches, found = iter(loader), []
    while True:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            # torch gives these only once in a process.
            warnings.filterwarnings("ignore", ".*(extremely slow|array is not writable)")
            try:
                found.append(repr(describe(next(batches))))
            except StopIteration:
                return found
            except Exception as error:
                found.append((type(error).__name__, str(error)))
        found += [sorted({str(each.message) for each in caught}), after_each()]


def compare(dataset, collator=None, batch_size=4, **options):
    """Returns what stats() says of the shortcut."""

    def program(make):
        own = copy.copy(collator)  # It may have a generator.
        return outcomes(make(dataset, batch_size, collate_fn=own, **options))

    return verdict(same_as_torch(program))


def unchanged(samples):
    return samples


def shifted(labels):
    return labels * 2


class Model:
    prepare_decoder_input_ids_from_labels = staticmethod(shifted)


# Seeded tables and options


def random_values(dice, kind, count):
    if pa.types.is_floating(kind):
        odd = [0.0, -0.0, 1e-50, float("inf")] + [float("nan")] * (dice.random() < 0.1)
        return [dice.choice(odd) if dice.random() < 0.1 else dice.gauss(0, 9) for _ in range(count)]
    if kind == pa.bool_():
        return [dice.random() < 0.5 for _ in range(count)]
    if kind in (pa.string(), pa.large_string()):
        return ["".join(dice.choices("ab é字\0", k=dice.randrange(4))) for _ in range(count)]
    limits = np.iinfo(kind.to_pandas_dtype())
    return [dice.choice([limits.min, limits.max, 0, 1, dice.randrange(99)]) for _ in range(count)]


def random_lists(dice, kind, lengths, values=random_values):
    lists = [pa.list_, pa.list_, pa.large_list]
    if len(set(lengths)) == 1 and lengths[0]:
        lists.append(lambda inner: pa.list_(inner, lengths[0]))
    return pa.array([values(dice, kind, length) for length in lengths], dice.choice(lists)(kind))


def random_column(dice, count, is_wild):
    kind = dice.choice([*INTEGERS, *REALS, *REALS, pa.bool_()])
    form = dice.choice(["one", "one", "alike", *["ragged", "text", "nested", "odd"] * is_wild])
    if form in ("one", "text"):
        kind = dice.choice([pa.string(), pa.large_string()]) if form == "text" else kind
        return pa.array(random_values(dice, kind, count), kind)
    if form == "nested":
        kind, width = dice.choice([kind, pa.string()]), dice.choice([2, 2, None])
        inner = functools.partial(random_values, dice, kind)
        lists = [[inner(width or dice.randrange(3)) for _ in range(3)] for _ in range(count)]
        return pa.array(lists, pa.list_(pa.list_(kind)))
    if form == "odd":
        choices = [[1, 2, None], [[1], None, [2]], [[1], [2], [None]], [{"a": 1}], [b"a"], [1e300]]
        return pa.array((dice.choice(choices) * count)[:count])
    alike = [dice.randrange(not is_wild, 4)] * count
    return random_lists(dice, kind, alike if form == "alike" else dice.choices(range(4), k=count))


def random_tokens(dice, count, is_wild, has_labels):
    def tokens(_, __, length):
        return dice.choices(range(100), k=length)

    lengths = dice.choices(range(not is_wild, 9), k=count)
    lengths = lengths if dice.random() < 0.8 else [dice.randrange(1, 9)] * count
    names = ["attention_mask", "token_type_ids", "special_tokens_mask"]
    names = ["input_ids", *dice.sample(names, dice.randrange(4))]
    columns = {name: random_lists(dice, dice.choice(INTEGERS), lengths, tokens) for name in names}
    if is_wild and dice.random() < 0.2:
        columns[dice.choice(names)] = random_column(dice, count, True)
    if has_labels:
        lengths = dice.choices(range(1, 9), k=count)
        name = dice.choice(["labels", "label"])
        columns[name] = random_lists(dice, dice.choice(INTEGERS), lengths, tokens)
    return columns


def random_collator(dice, kind, tokenizer, is_wild):
    tensors = {"return_tensors": dice.choice(["pt", "pt", "np"])}
    if kind in ("default_collate", "own"):
        return default_collate if kind == "default_collate" else unchanged
    if kind == "default_data_collator":
        function = transformers.default_data_collator
        return dice.choice([function, transformers.DefaultDataCollator(**tensors)])
    tokenizer.padding_side = dice.choice(["left", "right"])
    tokenizer.model_max_length = dice.choice([10, 12, int(1e30) if is_wild else 8])
    tokenizer.model_input_names = ["input_ids", *["attention_mask"] * (dice.random() < 0.9)]
    tokenizer.pad_token = dice.choice(["[PAD]", "[SEP]", *[None] * (dice.random() < 0.2 * is_wild)])
    options = {"pad_to_multiple_of": dice.choice([None, None, 1, 3, 8]), **tensors}
    if kind == "language":
        seed = dice.choice([None, 0, 5])
        options |= {"mlm": dice.random() < 0.7, "mlm_probability": 0.5, "seed": seed}
        options |= dice.choice([{}, {"mask_replace_prob": 1.0, "random_replace_prob": 0.0}])
        return DataCollatorForLanguageModeling(tokenizer, **options)
    fixed = transformers.utils.PaddingStrategy.MAX_LENGTH
    paddings = [True, True, "longest", "max_length", fixed, *[False, "do_not_pad"] * is_wild]
    options["padding"] = dice.choice(paddings)
    options["max_length"] = dice.choice([None, None, 8, 11, 6 if is_wild else 9])
    if kind == "padding":
        return DataCollatorWithPadding(tokenizer, **options)
    options |= {"label_pad_token_id": dice.choice([-100, 0]), "model": dice.choice([None, Model()])}
    return DataCollatorForSeq2Seq(tokenizer, **options)


def random_dataset(dice, columns, path, is_wild):
    names = dice.sample(list(columns), len(columns))
    columns = {name: columns[name] for name in names}
    if dice.random() < 0.5:
        dataset = kit.on_disk(path, columns, dice.choice([1, 3, 100]))
    else:
        dataset = kit.in_memory({name: column[1:] for name, column in columns.items()})
    if dice.random() < 0.15:
        dataset = datasets.concatenate_datasets([dataset, dataset])
    if dice.random() < 0.4:
        chosen = dice.choices(range(len(dataset)), k=len(dataset))
        chosen = dice.choice([chosen, chosen, range(2, len(dataset))])
        dataset = dataset.select(chosen, keep_in_memory=True, new_fingerprint="chosen")
    shown = dice.sample(names, dice.randint(1, len(names)))
    options = {"columns": shown, "output_all_columns": dice.random() < 0.5}
    options = options if is_wild and dice.random() < 0.3 else {}
    dataset.set_format(dice.choice([None, "torch", "numpy"]), **options)
    if is_wild and dice.random() < 0.2:
        dataset.set_transform(unchanged)  # Then only the collator is replaced.
    if dice.random() < 0.3:
        chosen = dice.choices(range(-is_wild, len(dataset) + is_wild), k=len(dataset))
        return Subset(dataset, dice.choice([list, np.array, torch.tensor])(chosen))
    return dataset


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind", ["default_collate", "own", "default_data_collator", "padding", "seq2seq", "language"]
)
def test_seeded_tables_and_options(kind, tmp_path):
    tokenizer, verdicts, cases = kit.tokenizer(), Counter(), 50 * ROUNDS
    for number in range(cases):
        dice, is_wild = random.Random(f"{kind} {number}"), number % 2
        count, columns = dice.randint(5, 14), {}
        if kind in ("padding", "seq2seq", "language"):
            columns = random_tokens(dice, count, is_wild, kind == "seq2seq" and number % 7)
        names = ["a", "b", *["label", "label_ids", "labels"] * (kind != "seq2seq" or is_wild)]
        for name in dice.sample(names, dice.randint(not columns, 2)):
            columns[name] = random_column(dice, count, is_wild)
        dataset = random_dataset(dice, columns, tmp_path / f"{number}.arrow", is_wild)
        collator = random_collator(dice, kind, tokenizer, is_wild)
        try:
            said = compare(dataset, collator, dice.choice([1, 3, 6]), shuffle=dice.random() < 0.7)
            assert not decision.switched_off
        except AssertionError as error:
            raise AssertionError(f"case {number}: {pa.table(columns).schema} {collator}") from error
        verdicts[is_wild, said in ("used", OWN_COLLATOR)] += 1
    assert verdicts[False, True] >= 0.3 * cases and verdicts[True, True], verdicts


# What it recognises


@pytest.fixture
def table(tmp_path):
    return kit.on_disk(tmp_path / "a.arrow", kit.classified())


@pytest.fixture
def padding():
    return DataCollatorWithPadding(kit.tokenizer())


@pytest.mark.parametrize(
    "derive",
    [
        lambda it: it.shuffle(seed=1),
        lambda it: it.filter(lambda row: row["label"]).with_format("np"),
        lambda it: it.shuffle(seed=1).map(lambda row: {"size": len(row["input_ids"])}),
        lambda it: it.train_test_split(0.5, seed=1)["test"].class_encode_column("label"),
        lambda it: it.add_column("text", ["a"] * 24).with_format("pt", ["input_ids", "label"]),
        lambda it: Subset(torch.utils.data.random_split(it, [20, 4])[0], range(3, 17)),
    ],
)
def test_datasets_as_the_library_derives_them(derive, table, padding):
    assert compare(derive(table), padding, shuffle=True) == "used"


def test_whole_words_are_masked_as_the_library_does():
    if not hasattr(DataCollatorForLanguageModeling, "whole_word_mask"):
        pytest.skip("this version of transformers has no such option")
    spans = [[[0, 0], [0, 2], [2, 4], [5, 7], [8, 9]]] * 8
    dataset = kit.in_memory({"input_ids": kit.token_rows(8, 5, 5), "offset_mapping": spans})
    options = {"mlm_probability": 0.5, "mask_replace_prob": 1, "random_replace_prob": 0}
    collator = DataCollatorForLanguageModeling(kit.tokenizer(), whole_word_mask=True, **options)
    assert compare(dataset, collator) == "used"


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("shares", [(0.15, 0.8, 0.1), (1, 0.3, 0.7), (0.5, 1, 0), (0.5, 0, 0)])
def test_masks_are_drawn_without_the_collators_code(shares, seed):
    names = "mlm_probability", "mask_replace_prob", "random_replace_prob"
    options = dict(zip(names, shares, strict=True))
    collator = DataCollatorForLanguageModeling(kit.tokenizer(), seed=seed, **options)
    dataset, calls = kit.in_memory(kit.classified(48, longest=99)), Counter()
    assert compare(dataset, collator) == "used"
    batches = iter(fastloader.DataLoader(dataset, 4, collate_fn=collator))
    next(batches)
    sys.setprofile(lambda frame, *_: calls.update([frame.f_code.co_name]))
    try:
        list(batches)
    finally:
        sys.setprofile(None)
    assert calls["torch_call"] and not calls["torch_mask_tokens"]


def test_masks_follow_changes_between_batches():
    def program(make):
        collator = DataCollatorForLanguageModeling(tokenizer := kit.tokenizer())
        dataset = kit.in_memory(kit.classified(4, shortest=50, longest=99))
        batches = iter(make(dataset, batch_sampler=[range(4)] * 99, collate_fn=collator))
        with pytest.MonkeyPatch.context() as patcher:
            changes = [
                int,
                lambda: setattr(collator, "mlm_probability", 0.9),
                lambda: setattr(collator, "mask_replace_prob", 0.1),
                lambda: setattr(tokenizer, "mask_token", "w9"),
                lambda: tokenizer.add_tokens(["new"]),
                lambda: setattr(collator, "generator", torch.Generator().manual_seed(1)),
                lambda: patcher.setattr(torch, "bernoulli", lambda odds, **_: odds.round()),
                patcher.undo,
                lambda: patcher.setattr(torch, "rand", None),
                patcher.undo,
                lambda: torch.set_default_dtype(torch.float64),
                lambda: torch.set_default_dtype(torch.float32),
            ]
            results = [(change(), next(batches))[1] for change in changes]
        collator.mlm_probability = 2.0
        with pytest.raises(RuntimeError):
            next(batches)
        return results

    assert verdict(same_as_torch(program)) == "used"


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_floats_take_the_default_dtype(dtype, padding):
    dataset = kit.in_memory({"input_ids": kit.token_rows(4), "label": [0.1, 0.2, 0.3, 0.4]})
    torch.set_default_dtype(dtype)
    try:
        assert (compare(dataset, padding) == "used") == (dtype is torch.float64)
        compare(dataset.with_format("torch"), padding)
    finally:
        torch.set_default_dtype(torch.float32)


def test_samples_share_memory_as_the_librarys_do(table):
    def storages(samples):
        return [
            [(it.untyped_storage().nbytes(), it.storage_offset()) for it in sample.values()]
            for sample in samples
        ]

    assert compare(table.with_format("torch"), storages).startswith("used in part")


class Subclass(datasets.Dataset):
    def __getitem__(self, key):
        return {"input_ids": super().__getitem__(key)["attention_mask"]}


class Padding(DataCollatorWithPadding):
    def __call__(self, samples):
        return super().__call__(samples[::-1])


def reversing(rows):
    return {"input_ids": [row[::-1] for row in rows["input_ids"]]}


def test_it_says_why_it_gives_way(table, padding):
    class Tokenizer(type(padding.tokenizer)):
        def _pad(self, inputs, **options):
            return super()._pad(inputs, **options) | {"extra": 1}

    other = copy.deepcopy(padding)
    other.tokenizer.__class__ = Tokenizer
    with_null = kit.in_memory({"input_ids": kit.token_rows(8), "label": [None] + [1] * 7})
    for dataset, collator, expected in [
        (table, Padding(padding.tokenizer), "used in part: the collator Padding runs as it is"),
        (table, other, "used in part: Tokenizer overrides _pad"),
        (Subclass(table.data), padding, "used in part: Subclass is not exactly a datasets.Dataset"),
        (ConcatDataset([table, table]), padding, "used in part: ConcatDataset is not exactly"),
        (table.with_transform(reversing), padding, "used in part: the dataset has a transform"),
        (table.with_format("torch", dtype=torch.int32), padding, "not used: the dataset has a"),
        (table.with_format("pandas"), len, "not used: the dataset's format is 'pandas'"),
        (with_null, padding, "used in part: the column 'label' has a null"),
        (Subset(table, [0, 1, 2, 3, 24]), padding, "used in part: an index is negative or out of"),
        (kit.in_memory({"x": [{"a": 1}]}), None, "not used: the column 'x' has the type struct"),
    ]:
        assert compare(dataset, collator).startswith(expected)
    assert compare(table, None, None) == "not used: batch_size is None"


@pytest.mark.parametrize("odd", [[1.5], [True], (1,), [2**63], [np.int32(1)], [[1]], 1, "a", None])
def test_a_transforms_odd_values_go_to_the_collator(odd, padding):
    def transform(rows):
        values = [odd if number == 7 else [number] for number in rows["x"]]
        return {"input_ids": [[1]] * len(values), "extra": values}

    dataset = kit.in_memory({"x": range(8)}).with_transform(transform)
    for collator in (padding, transformers.default_data_collator):
        assert compare(dataset, collator).startswith("used in part")


def test_a_difference_switches_it_off_with_one_warning(table, padding, monkeypatch):
    assert compare(table, padding) == "used"  # The fixed cases have passed.
    padded = rows.Writer.padded
    monkeypatch.setattr(rows.Writer, "padded", lambda *arguments: padded(*arguments) + 1)
    for where in ("on your samples", "on fixed cases"):
        with pytest.warns(UserWarning, match=f"switched off.*{where}") as caught:
            loader = same_as_torch(lambda make: list(make(table, 4, collate_fn=padding)))
        assert len(caught) == 1 and verdict(loader).startswith("not used")
        decision.switched_off.clear()
        monkeypatch.setattr(decision, "_verdicts", {})


def test_it_gives_way_to_a_library_with_other_insides(table, padding, monkeypatch):
    monkeypatch.delattr(datasets.formatting, "_FORMAT_TYPES")
    monkeypatch.setattr(datasets.arrow_dataset, "get_formatter", lambda *_, **__: PythonFormatter())
    assert "is not as expected" in compare(table, padding)


def test_an_old_pyarrow_breaks_no_loader(table, padding, monkeypatch):
    with monkeypatch.context() as patcher:
        for name in ("record_batch", "table", "array"):  # These took less in version 12.
            patcher.setattr(pa, name, len)
        for path in Path(checks.__file__).parent.glob("*.py"):
            runpy.run_path(str(path))
    monkeypatch.setattr(pa, "__version__", "12.0.1")
    assert compare(table, padding) == "not used: pyarrow is older than version 14"
    assert not same_as_torch(lambda make: list(make(range(4)))).stats().shortcuts


def test_the_check_tells_apart_what_only_looks_equal():
    values = [1, 1.0, True, [1], [1.0], np.int64(1), np.array([1]), np.array([1], np.int32)]
    values += [torch.tensor(1), torch.tensor([1]), torch.tensor([2]), {"a": 1, "b": 1}]
    values += [{"b": 1, "a": 1}, transformers.BatchEncoding({"a": 1, "b": 1})]
    assert len({repr(checks.content([value])) for value in values}) == len(values)


@pytest.mark.parametrize("column", ["tokens", "text"])
def test_a_damaged_file_is_left_to_the_library(column, tmp_path):
    values = {"tokens": [[1] * 0x1234] * 4, "text": ["a" * 0x1234] * 4}[column]
    path = kit.write_arrow(tmp_path / "a.arrow", {column: values})
    content, offset = path.read_bytes(), np.int32(2 * 0x1234).tobytes()
    assert content.count(offset) == 1
    path.write_bytes(content.replace(offset, np.int32(2**31 - 1).tobytes()))
    source = checks.TableRows(datasets.Dataset.from_file(str(path)))
    assert rows.samples_of(source.rows([0, 3])) == [{column: values[0]}] * 2
    for index in (1, 2):  # The library may read beyond the file here, so it is not asked.
        with pytest.raises(fastloader.contract.declined.Declined):
            rows.samples_of(source.rows([index]))


def test_text_that_is_not_utf8_raises_the_librarys_error(tmp_path):
    path = kit.write_arrow(tmp_path / "a.arrow", {"x": range(8), "text": ["a"] * 7 + ["XYZ"]})
    path.write_bytes(path.read_bytes().replace(b"XYZ", b"\xff\xff\xff"))
    dataset = datasets.Dataset.from_file(str(path))
    assert "UnicodeDecodeError" in repr(outcomes(StockLoader(dataset, 4)))
    assert compare(dataset, transformers.default_data_collator).startswith("used in part")


def test_only_the_record_batches_in_use_are_opened_and_few_stay_open(monkeypatch):
    batches = pa.table({"x": np.arange(3000)}).to_batches(1)
    dataset = datasets.Dataset(pa.Table.from_batches(batches), fingerprint="known")
    opened = []

    class Counting(list):
        def __getitem__(self, number):
            opened.append(number) if sys._getframe(1).f_code.co_name == "export" else None
            return super().__getitem__(number)

    dataset.data._batches = Counting(dataset.data._batches)
    monkeypatch.setattr(formats, "_MOST_OPEN_COLUMNS", 1000)
    loader = fastloader.DataLoader(dataset, 2, sampler=[5, 2999, 5, 6, 1005, 5])
    assert [batch["x"].tolist() for batch in loader] == [[5, 2999], [5, 6], [1005, 5]]
    assert opened == [5, 2999, 6, 1005, 5]


def test_a_step_that_keeps_giving_way_is_seldom_tried_until_it_works_again(monkeypatch):
    tried, rows_of = [], checks.TableRows.rows
    monkeypatch.setattr(
        checks.TableRows, "rows", lambda it, keys: tried.append(keys[0]) or rows_of(it, keys)
    )
    assert compare(kit.in_memory({"x": [None] * 200 + [1] * 99}), len, 1).startswith("used in part")
    assert len({*tried} & {*range(100, 200)}) < 10 and {*range(250, 299)} <= {*tried}


@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_long_rows_that_differ_in_length_are_not_copied_twice(format):
    dataset = kit.in_memory({"x": [np.ones(20_000 + more, "f4") for more in range(2)]})
    assert compare(dataset.with_format(format), len).startswith("not used: the column 'x' has long")


def test_the_check_does_not_spell_out_a_row_of_numbers():
    row = np.random.rand(1000).tolist()
    assert len(checks.content(row)[1]) < 10 * len(row)


# Changes and workers


def changes(table, collator, patcher):
    """Each changes the batches, and is left in force."""
    tokenizer, base = collator.tokenizer, transformers.PreTrainedTokenizerBase

    def patch(owner, name, change):
        original = getattr(owner, name)
        return lambda: patcher.setattr(owner, name, lambda *a, **k: change(original(*a, **k)))

    def with_more(batch):
        batch["more"] = batch["input_ids"]
        return batch

    return [
        lambda: setattr(tokenizer, "padding_side", "left"),
        lambda: setattr(tokenizer, "pad_token", "[SEP]"),
        lambda: setattr(collator, "pad_to_multiple_of", 16),
        lambda: setattr(collator, "tokenizer", kit.tokenizer()),
        lambda: table.set_format("torch", ["input_ids", "label"]),
        lambda: table.format["columns"].remove("label"),
        patch(transformers.data.data_collator, "pad_without_fast_tokenizer_warning", with_more),
        patcher.undo,
        patch(datasets.formatting.formatting, "_query_table", lambda rows: rows.slice(1)),
        patcher.undo,
        patch(base, "pad", with_more),
        patcher.undo,
        patch(datasets.formatting.TorchFormatter, "_tensorize", torch.neg),
        patcher.undo,
        patch(datasets.Dataset, "__getitems__", lambda samples: samples[::-1]),
        patcher.undo,
        patch(DataCollatorWithPadding, "__call__", with_more),
        patcher.undo,
        lambda: patcher.setattr(collator.tokenizer, "pad", lambda *_, **__: {"input_ids": 1}),
        patcher.undo,
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_changes_show_in_the_next_batch_or_with_workers_in_the_next_pass(workers, monkeypatch):
    monkeypatch.setattr(decision, "_verdicts", {})  # So that each worker tries the fixed cases.

    def program(make):
        table, collator = kit.in_memory(kit.classified(4)), DataCollatorWithPadding(kit.tokenizer())
        order = [range(4)] * (1 if workers else 99)
        loader = make(table, batch_sampler=order, collate_fn=collator)
        batches = (batch for _ in range(99) for batch in loader)
        with pytest.MonkeyPatch.context() as patcher:
            results = [describe(next(batches)), describe(next(batches))]
            if workers and make is not StockLoader:
                assert loader.stats().pass_starts[-1].way == "kept"
            for change in changes(table, collator, patcher):
                change()
                results.append(describe(next(batches)))
                assert results[-1] != results[-2], len(results)
        return results

    loader = same_as_torch(program, num_workers=workers)
    assert verdict(loader).startswith("used in part")


@pytest.mark.parametrize("kind", ["table", "masked", "seeded", "seq2seq"])
def test_forked_workers_use_it_and_are_kept(kind, tmp_path):
    columns = kit.classified(96, shortest=200, longest=300)  # Such batches lie in the ring.
    collator = DataCollatorForLanguageModeling(
        kit.tokenizer(), seed=5 if kind == "seeded" else None
    )
    if kind == "seq2seq":
        columns["label"] = kit.token_rows(96)
        collator = DataCollatorForSeq2Seq(kit.tokenizer(), Model())
    dataset = kit.on_disk(tmp_path / "a.arrow", columns).shuffle(seed=0)
    if kind == "table":
        dataset, collator = dataset.with_format("torch", ["label"]), None

    def program(make):
        loader = make(dataset, 24, True, num_workers=2, collate_fn=copy.copy(collator))
        return [list(loader) for _ in range(3)]

    stats = (loader := same_as_torch(program)).stats()
    assert {start.way for start in stats.pass_starts[1:]} == {"kept"}, stats.pass_starts
    assert verdict(loader) == "used"


def test_a_seeded_collator_that_the_parent_has_used_masks_as_in_new_workers(table):
    def program(make):
        collator = DataCollatorForLanguageModeling(kit.tokenizer(), mlm_probability=0.5, seed=5)
        collator([table[0]])  # Its generator is now this process's, and has drawn.
        loader = make(table, 4, num_workers=2, collate_fn=collator)
        return [list(loader), list(loader), collator([table[0]]), list(loader)]

    with same_as_torch(program) as loader:
        assert loader.stats().pass_starts[1].way == "kept"


def test_threads_use_it(table, padding):
    for dataset, collator in [(table, padding), (table.with_format("torch", ["label"]), None)]:

        def program(make):
            return list(make(dataset, 4, True, num_workers=2, collate_fn=collator))  # noqa: B023

        assert verdict(same_as_torch(program, worker_mode="thread")) == "used"


def test_spawned_workers_use_it(table):
    options = {"num_workers": 1, "multiprocessing_context": SPAWN}
    dataset = table.with_format("torch", ["label"])
    loader = same_as_torch(lambda make: list(make(dataset, 4)), **options)
    assert verdict(loader) == "used"


# Streams


@pytest.fixture(scope="module")
def parquet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    columns = kit.classified(46) | {"text": [f"w{number} w7" for number in range(46)]}
    return kit.streamed(kit.write_parquet(folder, columns), folder)


def for_the_model(collator):
    return RemoveColumnsCollator(collator, ["input_ids", "attention_mask", "label"])


def by_node(stream):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(stream, 1, 3)


STREAMS = {
    "plain": lambda it: it,
    "torch": lambda it: it.with_format("torch"),
    "shuffled": lambda it: it.shuffle(seed=1, buffer_size=7),
    "cut": lambda it: it.skip(3).take(30),
    "by node": by_node,
    "cast": lambda it: it.cast_column("label", datasets.Value("float32")),
    "mapped": lambda it: it.map(lambda row: {"label": len(row["text"])}),
}


@pytest.mark.parametrize(("name", "workers"), [*((it, 0) for it in STREAMS), ("shuffled", 2)])
def test_streams_keep_their_order_in_each_epoch(name, workers, parquet, padding):
    def program(make):
        stream, results = STREAMS[name](copy.deepcopy(parquet)), []
        loader = make(stream, 4, collate_fn=for_the_model(padding), num_workers=workers)
        # The threads that read ahead for a shuffle change the state at any time.
        state = stream.state_dict if name != "shuffled" else int
        for epoch in range(1 if name == "cut" else 2):
            stream.set_epoch(epoch)
            results += [outcomes(loader, state), state()]
        assert "input_ids" in repr(results[-2][-3])
        return results

    said = verdict(same_as_torch(program))
    if STREAMS_ARROW and name != "mapped":
        assert said == "used"
    else:
        assert said.startswith("not used" if name == "torch" else "used in part")


@pytest.mark.parametrize("name", ["plain", "torch"])
def test_a_streams_samples_reach_a_collator_of_the_users(name, parquet):
    said = compare(STREAMS[name](parquet), unchanged)
    assert said == OWN_COLLATOR or not STREAMS_ARROW


def test_a_stream_that_is_left_to_the_library_gives_the_first_reason(parquet, padding):
    said = compare(parquet.remove_columns("text").with_format("np"), padding)
    assert said.startswith("not used") and "stream" in said


def test_a_stream_with_nulls_or_a_patch_goes_to_the_library(tmp_path, monkeypatch):
    stream = kit.streamed(kit.write_parquet(tmp_path, {"x": [1] * 9 + [None] * 3}), tmp_path)
    assert "has a null" in compare(stream, unchanged) + compare(stream) or not STREAMS_ARROW

    def program(make):
        with monkeypatch.context() as patcher:
            results = [next(batches := iter(make(stream, 5, collate_fn=list)))]
            patcher.setattr(PythonFormatter, "format_batch", lambda *_: {"x": [7]})
            return [*results, *batches]

    same_as_torch(program).close()
    assert streams.version_obstacle() is None or not STREAMS_ARROW


def test_a_row_that_cannot_be_cast_ends_the_stream_with_the_librarys_error(tmp_path):
    stream = kit.streamed(kit.write_parquet(tmp_path, {"x": [1] * 4 + [999] * 8}, 1), tmp_path)
    stream = stream.cast_column("x", datasets.Value("int8"))
    assert "ArrowInvalid" in repr(outcomes(StockLoader(stream, 2))) or not STREAMS_ARROW
    compare(stream, None, 2)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_row_that_cannot_be_cast_raises_as_soon_as_it_is_taken(drop_last, tmp_path):
    stream = kit.streamed(kit.write_parquet(tmp_path, {"x": [1] * 8 + [999, 1]}, 1), tmp_path)
    stream = stream.cast_column("x", datasets.Value("int8"))
    same_as_torch(lambda make: outcomes(make(stream, 4, drop_last=drop_last), stream.state_dict))


@pytest.mark.filterwarnings("ignore")
def test_seeded_streams_have_the_librarys_state_after_each_batch(tmp_path):
    for number in range(8 * ROUNDS):
        dice, folder = random.Random(number), tmp_path / str(number)
        folder.mkdir()
        count, files = dice.randint(9, 30), dice.randint(1, 3)
        columns = {name: random_column(dice, count, number % 4 == 0) for name in "ab"}
        paths = kit.write_parquet(folder, columns, files, dice.randint(1, 9))
        source = kit.streamed(paths, tmp_path)
        names = [it for it in STREAMS if it not in ("cast", "mapped")]
        names = dice.sample([it for it in names if it != "shuffled" or files == 1], 2)
        size, collator, stop = dice.randint(1, 4), dice.choice([None, unchanged]), dice.randrange(3)

        def program(make):
            stream = STREAMS[names[0]](STREAMS[names[1]](copy.deepcopy(source)))  # noqa: B023
            loader = make(stream, size, collate_fn=collator)  # noqa: B023
            whole = outcomes(loader, stream.state_dict)
            stream.load_state_dict([*whole[2::3], stream.state_dict()][: stop + 1][-1])  # noqa: B023
            return whole, outcomes(loader, stream.state_dict)

        same_as_torch(program).close()


def test_a_state_of_the_librarys_resumes_a_stream_under_either_loader(parquet, padding):
    results = []
    for first, second in (LOADERS[:1] * 2, LOADERS, LOADERS[::-1]):
        stream, fresh = copy.deepcopy(parquet), copy.deepcopy(parquet)
        batches = iter(first(stream, 4, collate_fn=for_the_model(padding)))
        next(batches), next(batches)
        fresh.load_state_dict(stream.state_dict())
        results.append(describe(list(second(fresh, 4, collate_fn=for_the_model(padding)))))
    assert results[0] == results[1] == results[2] and len(results[0][1]) == 10


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_resumes_a_stream(workers, parquet, padding):
    options = {"collate_fn": for_the_model(padding), "num_workers": workers}
    first, second = (fastloader.DataLoader(copy.deepcopy(parquet), 4, **options) for _ in range(2))
    batches = iter(first)
    for _ in range(3):
        next(batches)
    second.load_state_dict(first.state_dict())
    expected = list(StockLoader(parquet, 4, **options))[3:]
    assert describe(list(second)) == describe(list(batches)) == describe(expected)
    assert verdict(first).startswith("used") and verdict(second).startswith("used")


# The Trainer


def train(folder, dataset):
    seed_all(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=100, intermediate_size=8, **sizes)
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, max_steps=4, learning_rate=0.01, **quiet)
    model = transformers.BertForSequenceClassification(config)
    # With a tokenizer, the Trainer makes its own DataCollatorWithPadding.
    trainer = transformers.Trainer(
        model, arguments, train_dataset=dataset, processing_class=kit.tokenizer()
    )
    trainer.train()
    return trainer, [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_trainer_reaches_the_same_weights(is_stream, table, parquet, tmp_path):
    dataset = parquet if is_stream else table
    _, expected = train(tmp_path, dataset)
    fastloader.patch()
    try:
        trainer, weights = train(tmp_path, dataset)
    finally:
        fastloader.unpatch()
    assert weights == expected
    said = verdict(trainer.accelerator._dataloaders[-1].base_dataloader)
    assert said == "used" if STREAMS_ARROW or not is_stream else said.startswith("used in part")


def test_the_librarys_sleep_at_the_end_of_a_stream_is_named(tmp_path, monkeypatch):
    if not hasattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN"):
        pytest.skip("this version does not sleep")
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0.2)
    paths = [str(tmp_path / f"{number}.parquet") for number in range(2)]
    for path in paths:
        datasets.Dataset.from_dict({"x": range(20)}).to_parquet(path)
    stream = datasets.load_dataset("parquet", data_files=paths, split="train", streaming=True)
    loader = fastloader.DataLoader(stream.shuffle(0), 4)
    assert len([*loader]) == 10
    (remedy,) = [it for it in loader.stats().remedies if "sleeps for 0.2 s" in it.finding]
    exec(remedy.line, {})
    assert datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN == 0
