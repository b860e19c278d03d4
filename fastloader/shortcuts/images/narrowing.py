"""Spares a small `Subset` of a large folder the cost of listing all its files."""

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import DatasetFolder

from fastloader.shortcuts.images.known_datasets import base_of
from fastloader.shortcuts.native.sources import twin_of
from fastloader.survey.wrappers import Nest, unwrap

# Picking a sample costs about as much as checking this many in a list that loaders share.
_LISTED_FOR_EACH_PICKED = 64
_FEW_FILES = 4096
_PLAIN_INDICES = (list, tuple, range, np.ndarray, torch.Tensor)


def narrowed(nest: Nest) -> Nest:
    """Lists only a nest's own files, if it is far smaller than its folders and has no bad index."""
    leaves = nest.leaves()
    if not nest.members or any(base_of(leaf) is not DatasetFolder for leaf in leaves):
        return nest
    if any(type(getattr(leaf, "samples", None)) is not list for leaf in leaves):
        return nest
    if any(
        type(each.chosen) not in _PLAIN_INDICES for each in nest.all() if each.chosen is not None
    ):
        return nest
    twins = []
    try:
        length = len(nest.chosen) if nest.firsts is None else int(nest.firsts[-1])
        listed = sum(len(leaf.samples) for leaf in leaves)
        if not length or listed < max(length * _LISTED_FOR_EACH_PICKED, _FEW_FILES):
            return nest
        order, done = np.empty(length, np.int64), 0
        for leaf, rows, places in nest.split(np.arange(length), np.arange(length)):
            twins.append(twin := twin_of(leaf, type(leaf)))
            twin.samples = [leaf.samples[row] for row in rows.tolist()]
            order[places] = np.arange(done, done := done + len(rows))
    except (TypeError, LookupError, AttributeError, OverflowError):
        return nest  # The error is for the batch that has that sample.
    joined = object.__new__(ConcatDataset)  # Its constructor would ask a subclass for its length.
    joined.datasets = twins
    joined.cumulative_sizes = np.cumsum([len(twin.samples) for twin in twins]).tolist()
    chosen = Subset(joined if len(twins) > 1 else twins[0], order.tolist())
    # The outermost wrapper decides which error a sampler's bad index gets.
    return unwrap(chosen if nest.firsts is None else ConcatDataset([chosen]))
