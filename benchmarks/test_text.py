"""Hugging Face datasets and collators, as the Trainer's examples use them.

Each number of workers is a workload of its own, so that torch always has as many as fastloader.
"""

import numpy as np
import pytest
import torch
from harness import WORKERS, data_path, drain, generated

import fastloader

datasets = pytest.importorskip("datasets")
transformers = pytest.importorskip("transformers")
pa = pytest.importorskip("pyarrow")
kit = pytest.importorskip("text_kit")

WORDS = 30_522  # As BERT has.
CONTENDERS = ("fastloader", "torch")


def sentences(count, typical, longest, seed=0):
    """Token ids, with lengths as skewed as those of real text."""
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(np.log(typical), 0.5, count).astype(int).clip(4, longest)
    return lists(lengths, rng.integers(5, WORDS, lengths.sum(), np.int32))


def lists(lengths, values):
    return pa.ListArray.from_arrays(np.r_[0, np.cumsum(lengths)].astype(np.int32), values)


def filled(like, value):
    lengths = np.diff(like.offsets)
    return lists(lengths, np.full(lengths.sum(), value, np.int8))


def classified(count):
    tokens = sentences(count, 55, 128)
    masks = {"token_type_ids": filled(tokens, 0), "attention_mask": filled(tokens, 1)}
    return {"label": np.arange(count) % 2, "input_ids": tokens, **masks}


def summarised(count):
    tokens, labels = sentences(count, 200, 512), sentences(count, 40, 128, 1)
    labels = labels.cast(pa.list_(pa.int64()))
    return {"input_ids": tokens, "attention_mask": filled(tokens, 1), "labels": labels}


def packed(count):
    ids = np.random.default_rng(0).integers(5, WORDS, count * 2048, np.int32)
    tokens = lists(np.full(count, 2048), ids)
    labels = tokens.cast(pa.list_(pa.int64()))
    return {"input_ids": tokens, "attention_mask": filled(tokens, 1), "labels": labels}


def unlabelled(count):
    columns = classified(count)
    return {name: columns[name] for name in ("input_ids", "token_type_ids", "attention_mask")}


def tabular(count):
    rng = np.random.default_rng(0)
    reals = {f"x{number}": rng.normal(size=count) for number in range(12)}
    return reals | {f"n{number}": rng.integers(0, 100, count) for number in range(5)}


def saved(make, count):
    """As `map` leaves it: mapped from a file, in record batches of 1,000 rows."""
    name = f"text-{make.__name__}-{count}.arrow"
    return datasets.Dataset.from_file(
        str(generated(name, lambda path: kit.write_arrow(path, make(count), 1000)))
    )


def streamed(count):
    def write(folder):
        folder.mkdir(exist_ok=True)
        kit.write_parquet(folder, classified(count), 4, 1000)

    paths = sorted(map(str, generated(f"text-parquet-{count}", write).iterdir()))
    return kit.streamed(paths, data_path("text-cache")).shuffle(seed=0, buffer_size=1000)


def padding():
    return transformers.DataCollatorWithPadding(kit.tokenizer(WORDS))


def counting(samples):
    """A collator of the user's own, which leaves nothing but the fetching to be timed."""
    return len(samples)


# The name, and then a function that gives the dataset, the batch size and the collator.
JOBS = {
    "padding": ("DataCollatorWithPadding", lambda: (saved(classified, 16_000), 32, padding())),
    "seq2seq": (
        "DataCollatorForSeq2Seq",
        lambda: (
            saved(summarised, 8000),
            16,
            transformers.DataCollatorForSeq2Seq(kit.tokenizer(WORDS), pad_to_multiple_of=8),
        ),
    ),
    "packed": (
        "packed rows of 2,048 tokens",
        lambda: (saved(packed, 2000), 8, transformers.default_data_collator),
    ),
    "masked": (
        "masked language modelling",
        lambda: (
            saved(unlabelled, 12_000),
            32,
            transformers.DataCollatorForLanguageModeling(kit.tokenizer(WORDS)),
        ),
    ),
    "table": (
        "17 columns with the torch format",
        lambda: (saved(tabular, 32_000).with_format("torch"), 256, None),
    ),
    "stream": ("streamed and shuffled Parquet", lambda: (streamed(16_000), 32, padding())),
    "own": ("rows for a collator of your own", lambda: (saved(classified, 16_000), 32, counting)),
}


@pytest.mark.parametrize("workers", [0, WORKERS])
@pytest.mark.parametrize("job", JOBS)
def test_text(compare, job, workers, monkeypatch):
    # The library would otherwise sleep for 5 s after each shuffled pass, under either loader.
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    name, make = JOBS[job]
    dataset, batch_size, collator = make()
    is_stream = job == "stream"

    def measure(clock, contender):
        options = {"collate_fn": collator, "num_workers": workers, "shuffle": not is_stream}
        if contender == "fastloader":
            loader = fastloader.DataLoader(dataset, batch_size, **options)
        else:
            options["persistent_workers"] = workers > 0
            loader = torch.utils.data.DataLoader(dataset, batch_size, **options)
        clock.measure(lambda: drain(loader), samples=16_000 if is_stream else len(dataset))
        if contender == "fastloader":
            assert loader.stats().shortcuts["datasets"].startswith("used")
            loader.close()

    count = f"{workers} workers" if workers else "no workers"
    compare(f"Hugging Face: {name}, batch {batch_size}, {count}", (measure, CONTENDERS), rounds=3)
