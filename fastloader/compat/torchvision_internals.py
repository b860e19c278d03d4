"""The settings that torchvision's v2 transforms work out when they are made, and use from then on.

A version that lacks one raises AttributeError, and that step is left to torchvision.
"""

from typing import Any

LOG_RATIO, FILL = "_log_ratio", "_fill"
# Where v1's functions pass their work on to.
FOR_IMAGES = "torchvision.transforms._functional_pil"
FOR_TENSORS = "torchvision.transforms._functional_tensor"
# `weights.transforms()` of a classifier gives one of these, which goes by those attributes.
PRESETS, PRESET = "torchvision.transforms._presets", "ImageClassification"
PRESET_SETTINGS = "resize_size", "crop_size", "mean", "std", "interpolation", "antialias"


def log_ratio(random_resized_crop: Any) -> list[float]:
    return list(getattr(random_resized_crop, LOG_RATIO).tolist())


def fill(random_crop: Any) -> Any:
    """Raises ValueError if it depends on the type of the input."""
    (only,) = getattr(random_crop, FILL).items()
    if only[0] != "others":
        raise ValueError("the fill is for one type")
    return only[1]
