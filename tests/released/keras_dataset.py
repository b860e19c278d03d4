"""It stands apart because Keras is slow to import."""

import os

from released_cases import ROWS

os.environ.setdefault("KERAS_BACKEND", "torch")
from keras.utils import PyDataset


class Batches(PyDataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index]
