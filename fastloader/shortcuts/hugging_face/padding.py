"""Counterparts of transformers' collators that pad. Import this only if the program has those."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers.data import data_collator as library
from transformers.tokenization_utils_base import BatchEncoding, PreTrainedTokenizerBase
from transformers.utils import PaddingStrategy

from fastloader.compat.checks import PatchWatch
from fastloader.contract.declined import Declined, decline_if
from fastloader.pool.job import Allocate
from fastloader.shortcuts.decision import StandIn
from fastloader.shortcuts.hugging_face.collators import (
    Counterpart,
    require_own_methods,
    writer_for,
)
from fastloader.shortcuts.hugging_face.masking import Masker
from fastloader.shortcuts.hugging_face.rows import (
    FLOAT64,
    INT64,
    PYTHON,
    Column,
    Rows,
    Writer,
    widened,
)

_COLLATING = ("__call__", "torch_call", "numpy_call", "torch_mask_tokens", "numpy_mask_tokens")
_PADDING = ("pad", "_pad", "_get_padding_truncation_strategies")
_TOKEN_COLUMNS = "input_ids token_type_ids special_tokens_mask"


class _FixedTokenizer(PreTrainedTokenizerBase):
    """Is just enough of a tokenizer to pad the fixed cases."""

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        return 7 if isinstance(tokens, str) else [7] * len(tokens)


def _fixed_tokenizer(side: str) -> Any:
    return _FixedTokenizer(pad_token="_", mask_token="?", padding_side=side)


def _rounded_up(width: Any, multiple: Any) -> int:
    multiple = 1 if multiple is None else multiple
    if type(width) is not int or type(multiple) is not int or width < 0 or multiple < 1:
        raise Declined("max_length or pad_to_multiple_of is not a plain positive integer")
    return -(-width // multiple) * multiple


def _unpadded(column: Column, writer: Writer) -> Any:
    cells = column.cells()
    number = widened(cells, writer.real_for_lists())
    if number == FLOAT64 and column.format != PYTHON:
        raise Declined(f"the column {column.name!r} goes from float32 to float64")
    return writer.stacked(column, cells, number)


class _Padding(Counterpart):
    def __init__(self, collator: Any, watch: PatchWatch) -> None:
        super().__init__(collator, watch)
        watch.add(collator, "tokenizer")
        self.tokenizer = collator.tokenizer
        if not isinstance(self.tokenizer, PreTrainedTokenizerBase):
            raise Declined(f"{type(self.tokenizer).__name__} is not a tokenizer")
        require_own_methods(collator, type(collator), watch, *_COLLATING)
        require_own_methods(self.tokenizer, PreTrainedTokenizerBase, watch, *_PADDING)
        decline_if(
            watch.patched(library, "pad_without_fast_tokenizer_warning")
            or watch.patched(sys.modules[BatchEncoding.__module__], "to_py_obj")
            or watch.patched(BatchEncoding, "__init__", "convert_to_tensors")
        )

    def _is_left(self) -> bool:
        if (side := self.tokenizer.padding_side) not in ("left", "right"):
            raise Declined(f"padding_side is {side!r}")
        return side == "left"

    def _pad(self, rows: Rows, writer: Writer, padding: Any, max_length: Any) -> Any:
        """Gives what the tokenizer's `pad` does."""
        tokenizer, names = self.tokenizer, self.tokenizer.model_input_names
        strategy = PaddingStrategy.LONGEST
        try:
            main, pad_id = rows[names[0]], None
            if padding is not True:  # This call would take a tenth of the usual batch's time.
                strategy, _, max_length, _ = tokenizer._get_padding_truncation_strategies(
                    padding=padding, max_length=max_length, verbose=False
                )
            if (
                strategy is not PaddingStrategy.DO_NOT_PAD
                and (pad_id := tokenizer.pad_token_id) < 0
            ):
                raise ValueError
        except Exception:
            raise Declined("the tokenizer refuses these columns or options") from None
        # The library makes lists of tensors and arrays only if it finds one in the main column.
        if main.format == PYTHON and any(column.format != PYTHON for column in rows.values()):
            raise Declined(f"the column {main.name!r} has another format than the others")
        tokens = main.cells()
        fills = {"token_type_ids": tokenizer.pad_token_type_id, "special_tokens_mask": 1}
        fills |= {"attention_mask": 0} if "attention_mask" in names else {}
        if strategy is PaddingStrategy.DO_NOT_PAD:
            decline_if("the collator does not pad rows that differ" if not tokens.shape else None)
            width, fills[main.name] = tokens.longest, 0
        else:
            width = tokens.longest if strategy is PaddingStrategy.LONGEST else max_length
            width = _rounded_up(width, self.collator.pad_to_multiple_of)
            fills[main.name] = pad_id
        batch, is_left = {}, self._is_left()
        for name, column in rows.items():
            if name not in fills:
                batch[name] = _unpadded(column, writer)
            elif (cells := tokens if column is main else column.cells()).has_lengths_of(tokens):
                batch[name] = writer.padded(column, cells, width, fills[name], is_left)
            else:
                raise Declined(f"the columns {name!r} and {main.name!r} differ in length")
        if "attention_mask" in fills and "attention_mask" not in batch:
            batch["attention_mask"] = writer.padded(main, tokens.ones(), width, 0, is_left)
        return BatchEncoding(batch)


class WithPadding(_Padding):
    def gather(self, rows: Rows, allocate: Allocate) -> Any:
        collator = self.collator
        writer = writer_for(collator.return_tensors, allocate)
        batch = self._pad(rows, writer, collator.padding, collator.max_length)
        for name in ("label", "label_ids"):
            if name in rows:
                batch.data["labels"] = batch.data.pop(name)
        return batch

    def librarys_gather(self, samples: list[Any]) -> Any:
        quiet = copy.copy(self.collator)
        quiet.max_length, quiet.model = None if quiet.padding is True else quiet.max_length, None
        return quiet(samples)

    def finish(self, batch: Any) -> Any:
        if self.collator.padding is True and (max_length := self.collator.max_length) is not None:
            # This is where the library warns that it ignores max_length.
            self.tokenizer._get_padding_truncation_strategies(padding=True, max_length=max_length)
        return batch

    @classmethod
    def fixed_cases(cls) -> Iterator[tuple[Any, str]]:
        kind = library.DataCollatorWithPadding
        yield kind(_fixed_tokenizer("right")), f"label {_TOKEN_COLUMNS}"
        yield kind(_fixed_tokenizer("left"), "max_length", 5, 4), "input_ids attention_mask"


class Seq2Seq(WithPadding):
    def gather(self, rows: Rows, allocate: Allocate) -> Any:
        collator, others = self.collator, dict(rows)
        labels = others.pop("label" if "label" in rows else "labels", None)
        writer = writer_for(collator.return_tensors, allocate)
        batch = self._pad(others, writer, collator.padding, collator.max_length)
        batch.data["labels"] = labels and self._labels(labels, writer)
        return batch

    def _labels(self, labels: Column, writer: Writer) -> Any:
        collator, cells = self.collator, labels.cells()
        if collator.padding is False or collator.padding == PaddingStrategy.DO_NOT_PAD:
            if labels.format != PYTHON or not cells.shape:
                raise Declined(
                    "the collator does not pad, and the labels are no lists of one length"
                )
            return writer.stacked(labels, cells, INT64)
        is_fixed = (
            collator.padding == PaddingStrategy.MAX_LENGTH and collator.max_length is not None
        )
        width = collator.max_length if is_fixed else cells.longest
        width = _rounded_up(width, collator.pad_to_multiple_of)
        return writer.padded(labels, cells, width, collator.label_pad_token_id, self._is_left())

    def finish(self, batch: Any) -> Any:
        labels, model = super().finish(batch)["labels"], self.collator.model
        if labels is not None and hasattr(model, "prepare_decoder_input_ids_from_labels"):
            batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=labels)
        return batch

    @classmethod
    def fixed_cases(cls) -> Iterator[tuple[Any, str]]:
        kind = library.DataCollatorForSeq2Seq
        yield kind(_fixed_tokenizer("right")), f"labels {_TOKEN_COLUMNS}"
        yield kind(_fixed_tokenizer("left"), None, "max_length", 5, 4, -1), "input_ids labels"


class LanguageModeling(_Padding):
    """Pads and finds the special tokens, and then runs the collator's own code around a Masker."""

    def __init__(self, collator: Any, watch: PatchWatch) -> None:
        super().__init__(collator, watch)
        self._masker = Masker(collator, watch)
        watch.add(self.tokenizer, name := "get_special_tokens_mask")
        self._knows_special_tokens = not watch.patched(PreTrainedTokenizerBase, name) and (
            getattr(getattr(self.tokenizer, name), "__func__", None)
            is getattr(PreTrainedTokenizerBase, name)
        )

    def _adds_mask(self, batch: Any) -> bool:
        is_wanted = self.collator.mlm and "special_tokens_mask" not in batch.data
        return is_wanted and self._knows_special_tokens and "input_ids" in batch.data

    def _options(self) -> dict[str, Any]:
        names = "return_tensors", "pad_to_multiple_of"
        return {name: getattr(self.collator, name) for name in names}

    def gather(self, rows: Rows, allocate: Allocate) -> Any:
        batch = self._pad(rows, writer_for(self.collator.return_tensors, allocate), True, None)
        if self._adds_mask(batch):
            tokens, special = batch["input_ids"], self.tokenizer.all_special_ids
            is_tensor = type(tokens) is torch.Tensor
            mask = np.isin(np.from_dlpack(tokens), special, kind="sort").astype(np.int64)
            batch["special_tokens_mask"] = torch.from_numpy(mask) if is_tensor else mask
        return batch

    def librarys_gather(self, samples: list[Any]) -> Any:
        tokenizer, options = self.tokenizer, self._options()
        batch = library.pad_without_fast_tokenizer_warning(tokenizer, samples, **options)
        if self._adds_mask(batch):
            rows = batch["input_ids"].tolist()
            batch["special_tokens_mask"] = [
                tokenizer.get_special_tokens_mask(row, already_has_special_tokens=True)
                for row in rows
            ]
        return batch.convert_to_tensors(options["return_tensors"])

    def finish(self, batch: Any) -> Any:
        def pad(_: Any, **options: Any) -> Any:
            decline_if(None if options == self._options() else "the collator pads in a new way")
            return batch

        collator, kind = self.collator, type(self.collator)
        call = kind.torch_call if collator.return_tensors == "pt" else kind.numpy_call
        tokenizer = StandIn(self.tokenizer, pad=pad)
        return call(StandIn(collator, tokenizer=tokenizer, torch_mask_tokens=self._masker), [{}])

    @classmethod
    def fixed_cases(cls) -> Iterator[tuple[Any, str]]:
        kind = library.DataCollatorForLanguageModeling
        yield kind(_fixed_tokenizer("right")), "input_ids attention_mask"
        yield kind(_fixed_tokenizer("left"), pad_to_multiple_of=4), _TOKEN_COLUMNS


COUNTERPARTS: dict[str, type[Counterpart]] = {
    "DataCollatorWithPadding": WithPadding,
    "DataCollatorForSeq2Seq": Seq2Seq,
    "DataCollatorForLanguageModeling": LanguageModeling,
}
