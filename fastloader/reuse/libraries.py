"""The libraries that we know: what their state is, beyond the plain Python objects that hold most.

A library belongs in TRUSTED only with tests in tests/reuse/isolated/libraries.py that change its
objects between epochs, in the parent and in a worker, and compare with torch. Any compiled type
that has no adapter here still cannot be compared, and so is an adapter that fails on another
version of its library.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fastloader.reuse import adapters
from fastloader.reuse.snapshot import Visitor


@dataclass(frozen=True)
class Library:
    """Lists of names are strings, with spaces between."""

    uses: str = ""  # Other trusted libraries, whose options show in this one's results.
    options: Mapping[str, str] = field(default_factory=dict)  # Globals, by module.
    registries: Mapping[str, str] = field(default_factory=dict)  # Those that imports add to.
    hidden: Visitor | None = None  # Records options that only a call can read. Gets the module.
    adapters: Mapping[str, Visitor] = field(default_factory=dict)  # By the name of a class.
    hidden_draws: str = ""  # Functions that draw from a generator that cannot be read.
    threads: str = ""  # How the names begin of its idle threads, which may outlast a pass.


def _constants(names: str) -> dict[str, Visitor]:
    return dict.fromkeys(names.split(), adapters.visit_constant)


_PLAIN = """
    torch numpy h5py fastloader typing_extensions albucore numcodecs soundfile toolz
    __future__ abc argparse array base64 binascii bisect builtins bz2 cmath codecs collections
    contextlib copy copyreg csv dataclasses datetime decimal enum errno fnmatch fractions functools
    genericpath glob gzip hashlib heapq io itertools json logging lzma math mmap multiprocessing
    numbers operator os pathlib pickle posix posixpath random re reprlib shutil stat string
    struct sys tarfile thread threading time types typing unicodedata uuid warnings wave zipfile
    zlib
"""

TRUSTED: dict[str, Library] = {
    **dict.fromkeys(_PLAIN.split(), Library()),
    "signal": Library(hidden=adapters.timer_handlers),
    "PIL": Library(
        options={
            "PIL.Image": "MAX_IMAGE_PIXELS WARN_POSSIBLE_FORMATS",
            "PIL.ImageFile": "LOAD_TRUNCATED_IMAGES MAXBLOCK SAFEBLOCK",
        },
        registries={"PIL.Image": "OPEN DECODERS"},
        hidden=adapters.pillow_plugin_options,
    ),
    "torchvision": Library(
        uses="PIL",
        options={
            "torchvision": "_image_backend _video_backend",
            "torchvision.tv_tensors._torch_function_helpers": "_TORCHFUNCTION_SUBCLASS",
        },
        registries={"torchvision.transforms.v2.functional._utils": "_KERNEL_REGISTRY"},
    ),
    "timm": Library(uses="torchvision"),
    # It seeds OpenCV's generator itself, before each use.
    "albumentations": Library(uses="cv2"),
    "cv2": Library(
        hidden=adapters.opencv_options, hidden_draws="randu randn randShuffle kmeans grabCut theRNG"
    ),
    "scipy": Library(),
    "pandas": Library(
        options={"pandas._config.config": "_global_config"},
        adapters={
            "NDFrame": adapters.visit_frame,
            "Index": adapters.visit_index,
            "ExtensionArray": adapters.visit_pandas_array,
            "CategoricalDtype": adapters.visit_categories,
            **_constants("ExtensionDtype _Timestamp _Timedelta _Period _NaT NAType Interval"),
        },
    ),
    # Arrow's data cannot change.
    "pyarrow": Library(
        adapters=_constants("Table RecordBatch ChunkedArray Array Schema Field DataType Scalar")
    ),
    "datasets": Library(
        uses="pyarrow pandas PIL fsspec",
        hidden=adapters.datasets_options,
        adapters={"IterableDataset": adapters.visit_stream_of_datasets},
        threads="fsspecIO",
    ),
    "fsspec": Library(options={"fsspec.config": "conf"}, threads="fsspecIO"),
    "transformers": Library(uses="tokenizers PIL torchvision"),
    "tokenizers": Library(
        adapters={"Tokenizer": adapters.visit_tokenizer, "AddedToken": adapters.visit_added_token}
    ),
    "webdataset": Library(
        uses="PIL",
        options={"webdataset.utils": "enforce_security"},
        registries={"webdataset.gopen": "gopen_schemes", "webdataset.autodecode": "decoders"},
    ),
    "lmdb": Library(
        adapters={
            "Environment": adapters.visit_lmdb_environment,
            "Transaction": adapters.visit_lmdb_transaction,
            **_constants("_Database"),
        }
    ),
    "xarray": Library(uses="pandas zarr dask", options={"xarray.core.options": "OPTIONS"}),
    "zarr": Library(hidden=adapters.zarr_options, threads="zarr_ asyncio_"),
    "dask": Library(options={"dask.config": "config"}, threads="ThreadPoolExecutor"),
}

# Not the user's code, and too large to walk. Under fork they cannot be compared. In a spawned
# worker their globals are left as they are, and they may import what they like.
_UNTRUSTED = """
    IPython _pytest accelerate aiohttp anndata av boto3 botocore cftime cloudpickle cupy decord
    diffusers dill einops flax gcsfs google grain h5netcdf hdf5plugin huggingface_hub hydra imageio
    jax jaxlib joblib keras kornia librosa lightning lightning_fabric matplotlib monai netCDF4
    networkx nibabel nltk numba polars psutil pydantic pydicom pytest pytorch_lightning rasterio ray
    rdkit requests rich s3fs safetensors sentencepiece skimage sklearn spacy streaming sympy
    tensorflow tensorstore tifffile tiktoken torch_geometric torchaudio torchcodec torchdata
    torchio torchmetrics tqdm urllib3 wandb
"""
UNTRUSTED = frozenset(_UNTRUSTED.split())
