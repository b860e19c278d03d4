"""Tells at which row, its time, each sample of a dataset is."""

from __future__ import annotations

import numpy as np


class Timeline:
    def __init__(self, episodes: np.ndarray, stride: int) -> None:
        """Each row of `episodes` has an episode's first row, end, first time and sample count."""
        self.episodes, self.stride = np.ascontiguousarray(episodes, np.int64), stride
        self._first_times, self._counts = self.episodes[:, 2], self.episodes[:, 3]
        self._firsts = np.cumsum(self._counts) - self._counts
        self.count = int(self._counts.sum())

    @classmethod
    def within(cls, ends: np.ndarray, earliest: int, latest: int, stride: int = 1) -> Timeline:
        """Keeps the times whose rows, from `earliest` to `latest` on, are in their episode."""
        firsts = np.append(0, ends[:-1])
        first_times = firsts - min(earliest, 0)
        counts = -((first_times + max(latest, 0) - ends) // stride)
        return cls(np.stack([firsts, ends, first_times, counts], 1)[counts > 0], stride)

    @classmethod
    def of_rows(cls, count: int) -> Timeline:
        return cls.within(np.array([count]), 0, 0)

    def times(self, samples: np.ndarray) -> np.ndarray:
        episodes = np.searchsorted(self._firsts, samples, "right") - 1
        return self._first_times[episodes] + (samples - self._firsts[episodes]) * self.stride

    def first_samples(self, times: np.ndarray) -> np.ndarray:
        """Gives the first sample at or after each time, or else `count`."""
        episodes = np.maximum(np.searchsorted(self._first_times, times, "right") - 1, 0)
        inside = -((self._first_times[episodes] - times) // self.stride)
        return self._firsts[episodes] + np.clip(inside, 0, self._counts[episodes])
