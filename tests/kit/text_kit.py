"""Hugging Face tokenizers, tables and streams, made without the Hub."""

import datasets
import datasets.io.parquet
import numpy as np
import pyarrow as pa
import pyarrow.parquet

SPECIAL = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "pad", "sep", "mask")}


def tokenizer(words=100, **options):
    import tokenizers
    import transformers

    names = [*SPECIAL.values(), *(f"w{number}" for number in range(len(SPECIAL), words))]
    vocabulary = {name: number for number, name in enumerate(names)}
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL, **options)


def token_rows(count, shortest=1, longest=9, words=100, seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(shortest, longest + 1, count)
    return [rng.integers(0, words, length).tolist() for length in lengths]


def classified(count=24, **options):
    """The columns that tokenising gives for a task such as GLUE, with the library's types."""
    rows = token_rows(count, **options)
    return {
        "label": pa.array(np.arange(count) % 2),
        "input_ids": pa.array(rows, pa.list_(pa.int32())),
        "token_type_ids": pa.array([[0] * len(row) for row in rows], pa.list_(pa.int8())),
        "attention_mask": pa.array([[1] * len(row) for row in rows], pa.list_(pa.int8())),
    }


def write_arrow(path, columns, batch_rows=5):
    table = pa.table(columns)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, batch_rows)
    return path


def on_disk(path, columns, batch_rows=5):
    """A memory-mapped dataset with many record batches."""
    return datasets.Dataset.from_file(str(write_arrow(path, columns, batch_rows)))


def in_memory(columns):
    return datasets.Dataset(pa.table(columns), fingerprint="known")


def write_parquet(folder, columns, files=2, group_rows=5):
    table, paths = pa.table(columns), [f"{folder}/{number}.parquet" for number in range(files)]
    share = -(-len(table) // files)
    for number, path in enumerate(paths):
        pyarrow.parquet.write_table(table.slice(number * share, share), path, group_rows)
    return paths


def streamed(paths, cache):
    """As load_dataset("parquet", ..., streaming=True) gives it, but without its call to the Hub."""
    reader = datasets.io.parquet.ParquetDatasetReader(paths, cache_dir=str(cache), streaming=True)
    return reader.read()
