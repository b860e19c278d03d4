"""Masks tokens as `DataCollatorForLanguageModeling` does, with its draws and in fewer steps.

On the CPU, `torch.bernoulli` compares what `torch.rand` would give with each probability. Neither
library promises that, so each set of options is first tried both ways, with generators of its own.
"""

import copy
from types import BuiltinFunctionType
from typing import Any

import torch

from fastloader.compat.checks import PatchWatch

_FUNCTIONS = ("bernoulli", "full", "rand", "randint", "where")
_IGNORED_LABEL = -100


class Masker:
    """Stands for one collator's `torch_mask_tokens`, and calls that where it cannot."""

    def __init__(self, collator: Any, watch: PatchWatch) -> None:
        watch.add(torch, *_FUNCTIONS)
        is_stock = all(type(getattr(torch, name)) is BuiltinFunctionType for name in _FUNCTIONS)
        self._collator, self._is_possible = collator, is_stock and hasattr(collator, "generator")
        self._options: object = None
        self._odds: torch.Tensor | None = None

    def __call__(self, tokens: Any, special_tokens_mask: Any = None, **others: Any) -> Any:
        collator, special = self._collator, special_tokens_mask
        if (
            self._is_possible
            and special is not None
            and (tokens.dtype, tokens.ndim, tokens.shape) == (torch.int64, 2, special.shape)
            and all(value is None for value in others.values())
            and (odds := self._checked_odds()) is not None
            and type(mask_id := self._mask_id()) is int
        ):
            return self._masked(tokens, special, odds, mask_id, collator.generator)
        return collator.torch_mask_tokens(tokens, special_tokens_mask=special, **others)

    def _mask_id(self) -> Any:
        return self._collator.tokenizer.convert_tokens_to_ids(self._collator.tokenizer.mask_token)

    def _masked(self, tokens: Any, special: Any, odds: Any, mask_id: int, generator: Any) -> Any:
        draws = torch.rand((len(odds), *tokens.shape), generator=generator)
        is_chosen, is_masked, *is_random = (draws < odds).unbind()
        is_chosen &= special.logical_not()
        labels = torch.where(is_chosen, tokens, _IGNORED_LABEL)
        if is_random:
            words = torch.randint(len(self._collator.tokenizer), tokens.shape, generator=generator)
            torch.where(is_random[0] & is_chosen, words, tokens, out=tokens)
        return tokens.masked_fill_(is_masked & is_chosen, mask_id), labels

    def _checked_odds(self) -> torch.Tensor | None:
        collator = self._collator
        shares = collator.mlm_probability, collator.mask_replace_prob, collator.random_replace_prob
        are_words_whole = getattr(collator, "whole_word_mask", False)
        if are_words_whole or {*map(type, shares)} != {float}:
            return None
        if self._options != (options := (shares, torch.get_default_dtype())):
            try:
                odds = self._odds_that_agree(*shares)
            except Exception:
                odds = None
            self._options, self._odds = options, odds
        return self._odds

    def _odds_that_agree(self, chosen: float, masked: float, random: float) -> torch.Tensor | None:
        """Gives the probability of each kind of draw, if the results are then the library's."""
        last = [] if masked == 1 or random == 0 else [random / (1 - masked)]
        odds, tokens = torch.tensor([chosen, masked, *last]).view(-1, 1, 1), torch.arange(999)
        tokens, twin = tokens.view(9, -1), copy.copy(self._collator)
        special = (tokens % 7 == 0).long()
        twin.generator, own = (torch.Generator().manual_seed(1) for _ in range(2))
        theirs = *twin.torch_mask_tokens(tokens.clone(), special), twin.generator.get_state()
        ours = *self._masked(tokens, special, odds, self._mask_id(), own), own.get_state()
        pairs = zip(ours, theirs, strict=True)
        agrees = all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)
        return odds if agrees and odds.dtype is torch.float32 else None
