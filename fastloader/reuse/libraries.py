"""The libraries that we know: what their compiled code keeps, and which of their caches never show.

Python code needs no row, since what it names is compared. A row is a statement about compiled code,
or an exception. A library belongs here only with tests in tests/reuse/test_libraries.py. An adapter
that fails on another version of its library makes the object one that cannot be compared.
"""

import functools
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from fastloader.reuse import adapters, arrow, buffers
from fastloader.reuse.snapshot import Visitor

SETTER = re.compile(r"_*(set|enable|disable|register)(_|[A-Z]).*")


@dataclass(frozen=True)
class Library:
    """Each string is a list with spaces between. Functions are given as regular expressions."""

    # Compiled functions that tell of the process or change it, besides those named like setters.
    traces: str = ""
    harmless: str = ""  # The exceptions to both.
    hidden_draws: str = ""  # Functions that draw from a generator that cannot be read.
    # State in C, by module: each is "setter=getter", or a setter whose getter has "get" for "set".
    settings: Mapping[str, str] = field(default_factory=dict)
    # By module, the names that its code may use and that cannot show in a batch. "*" is all.
    ignored: Mapping[str, str] = field(default_factory=dict)
    adapters: Mapping[str, Visitor] = field(default_factory=dict)  # By the name of a class.
    threads: str = ""  # How the names begin of its idle threads, or of their executors' modules.

    def accessors(self) -> list[tuple[str, str, str]]:
        """The module, setter and getter of each setting."""
        return [
            (module, setter, getter or setter.replace("set", "get", 1))
            for module, rows in self.settings.items()
            for setter, _, getter in (row.partition("=") for row in rows.split())
        ]

    def leaves_trace(self, function_name: str) -> bool:
        return (
            bool(SETTER.fullmatch(function_name) or _matches(self.traces, function_name))
            and not _matches(self.harmless, function_name)
            and not any(function_name == setter for _, setter, _ in self.accessors())
        )


def _matches(patterns: str, name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in patterns.split())


def _constants(names: str) -> dict[str, Visitor]:
    return dict.fromkeys(names.split(), adapters.visit_constant)


def _only(harmless: str, **rest: Mapping[str, str]) -> Library:
    return Library(traces=".*", harmless=harmless, **rest)  # type: ignore[arg-type]


# Every other compiled function of the standard library counts as leaving a trace.
_PURE_STANDARD = """
    array ast asyncio binascii bisect blake2 builtins bz2 cmath collections contextvars datetime
    elementtree errno functools grp hashlib heapq io itertools json lzma marshal math md5 mmap
    opcode operator pickle pwd pyexpat queue random select sha1 sha2 sha256 sha3 sha512 sqlite3 sre
    ssl stat statistics string struct typing unicodedata uuid warnings zlib zoneinfo zstd
"""
_FILE_CALLS = r"""
    [lf]?stat(vfs|_result)? listdir scandir DirEntry open close p?(read|write)v? lseek fsync access
    readlink getcwdb? mkdir rmdir remove unlink rename replace chmod utime f?truncate fspath
    posix_fadvise isatty get_terminal_size terminal_size strerror urandom getrandom cpu_count uname
    sched_[gs]etaffinity gete?[ug]id putenv unsetenv _path_.* _get.*name
"""
_WINDOWS_FILE_CALLS = r"""
    LCMapStringEx GetACP Get(Long|Short)PathName NeedCurrentDirectoryForExePath GetFileType
    (Create|Read|Write)File CopyFile2 CloseHandle PeekNamedPipe WaitFor.*
"""
_TORCH_SETTINGS = """
    _set_mkldnn_enabled _set_mkldnn_deterministic _set_onednn_allow_tf32 _set_nnpack_enabled
    _set_qengine _set_float32_matmul_precision _set_cpu_allow_fp16_reduced_precision_reduction
    _set_deterministic_algorithms _set_deterministic_fill_uninitialized_memory _set_warnAlways
    _set_cudnn_enabled _set_cudnn_benchmark _set_cudnn_deterministic _set_cudnn_allow_tf32
    _set_cublas_allow_tf32 _set_cublas_allow_fp16_accumulation _set_miopen_immediate
    _set_cublas_allow_fp16_reduced_precision_reduction _set_math_sdp_allow_fp16_bf16_reduction
    _set_cublas_allow_bf16_reduced_precision_reduction _set_sdp_priority_order
    _set_sdp_use_flash=_get_flash_sdp_enabled _set_sdp_use_math=_get_math_sdp_enabled
    _set_sdp_use_mem_efficient=_get_mem_efficient_sdp_enabled
    _set_sdp_use_cudnn=_get_cudnn_sdp_enabled _set_autograd_fallback_mode
    _set_backcompat_broadcast_warn _set_backcompat_keepdim_warn _set_graph_executor_optimize
    _set_check_sparse_tensor_invariants=_check_sparse_tensor_invariants
    _set_grad_enabled=is_grad_enabled _set_fwd_grad_enabled=_is_fwd_grad_enabled
    _set_default_dtype=get_default_dtype set_anomaly_enabled=is_anomaly_enabled
    _set_multithreading_enabled=_is_multithreading_enabled _set_torch_function_state
    _set_view_replay_enabled=_is_view_replay_enabled
    set_autocast_cache_enabled=is_autocast_cache_enabled
"""

STANDARD: dict[str, Library] = {
    **dict.fromkeys(_PURE_STANDARD.split(), Library()),
    **dict.fromkeys(("posix", "nt"), _only(_FILE_CALLS)),
    "winapi": _only(_WINDOWS_FILE_CALLS),
    "msvcrt": _only("(get|open)_osfhandle setmode"),
    "abc": Library(traces="_abc_register"),
    "codecs": Library(traces="(un)?register", ignored={"encodings": "_cache"}),
    "csv": Library(settings={"_csv": "field_size_limit=field_size_limit"}),
    "decimal": Library(),
    "gc": _only("collect isenabled enable disable get_referents is_tracked"),
    "locale": _only("setlocale getencoding localeconv nl_langinfo strcoll strxfrm Error"),
    "socket": Library(settings={"_socket": "setdefaulttimeout"}),
    "sys": _only(
        "exc_info exception exit intern audit is_finalizing get.* _getframe.*",
        settings={"sys": "setrecursionlimit set_int_max_str_digits"},
        ignored={"sys": "modules stdout stderr path meta_path path_importer_cache"},
    ),
    "thread": _only("allocate_lock LockType lock RLock _local get_ident"),
    "time": Library(traces="tzset (process|thread)_time.* clock_settime.*"),
    # What is left of these is looked for directly: threads, descriptors, imports and exit hooks.
    **{
        package: _only("", ignored={package: "*"})
        for package in ("importlib", "threading", "concurrent", "selectors", "multiprocessing")
    },
    "asyncio": Library(ignored={"asyncio": "*"}),
    "logging": Library(ignored={"logging": "getpid current_process _startTime"}),
    "weakref": Library(ignored={"weakref": "finalize register"}),  # Finalizers are counted.
    "re": Library(ignored={"re": "_cache _cache2"}),
}
# Their state cannot be seen from outside.
_UNKNOWN_STANDARD = frozenset({"ctypes", "tkinter", "curses", "dbm", "gdbm", "readline"})

TRUSTED: dict[str, Library] = {
    **dict.fromkeys(("albucore", "albumentations", "numcodecs", "pycocotools"), Library()),
    **dict.fromkeys(
        ("cloudpickle", "scipy", "soundfile", "timm", "toolz", "torchaudio"), Library()
    ),
    **dict.fromkeys(("packaging", "torchvision", "xarray"), Library()),
    # A collator only asks whether it is in a worker, and whether that has made its generator yet.
    "transformers": Library(ignored={"transformers.data.data_collator": "getpid current_process"}),
    # It only mixes the pid into seeds that also have the clock.
    "webdataset": Library(
        ignored={"webdataset.filters": "getpid", "webdataset.shardlists": "getpid"}
    ),
    "fastloader": Library(ignored={"fastloader": "*"}),
    "typing_extensions": Library(ignored={"typing_extensions": "f_globals"}),
    "torch": Library(
        # Each pass sets the threads anew, and settings.py compares autocast.
        harmless="set_num_threads set_autocast_(enabled|dtype) "
        "_set_(conj|neg|tensor_metadata) set_eval_frame",
        settings={"torch._C": _TORCH_SETTINGS},
        adapters=_constants("OperatorBase OpOverloadPacket"),
        ignored={
            "torch.utils.data._utils.worker": "_worker_info",
            "torch.multiprocessing.reductions": "*",
            "torch.jit._builtins": "*",
            "torch._custom_class_base": "_FakeScriptObject_cls",
            "torch._opaque_base": "_FakeScriptObject_cls",  # It was here before 2.14.
        },
    ),
    "numpy": Library(),
    "h5py": Library(),
    "PIL": Library(ignored={"PIL.Image": "_initialized"}),
    "tqdm": Library(ignored={"tqdm": "*"}),
    "cv2": Library(
        harmless="setIdentity setRNGSeed",  # Only a hidden draw could show the seed.
        hidden_draws="randu randn randShuffle kmeans grabCut theRNG",
        settings={
            "cv2": "setNumThreads setUseOptimized=useOptimized "
            "setUseExactNumpyDtypes=useExactNumpyDtypes",
            "cv2.ipp": "setUseIPP=useIPP",
        },
    ),
    "pandas": Library(
        adapters={
            "NDFrame": adapters.visit_frame,
            "Index": adapters.visit_index,
            "ExtensionArray": adapters.visit_pandas_array,
            "CategoricalDtype": adapters.visit_categories,
            **_constants("ExtensionDtype _Timestamp _Timedelta _Period _NaT NAType Interval"),
        },
    ),
    "pyarrow": Library(
        settings={"pyarrow": "set_cpu_count=cpu_count set_io_thread_count=io_thread_count"},
        adapters={
            **dict.fromkeys(("Table", "RecordBatch", "ChunkedArray", "Array"), arrow.visit_data),
            **dict.fromkeys(("ListScalar", "StructScalar"), adapters.visit_hidden),
            **_constants("Schema Field DataType Scalar"),
        },
    ),
    "datasets": Library(
        adapters={
            # It holds the Hub's table of file systems, only so that a pickle takes that along.
            "IterableDataset": adapters.all_but("__hffs_cache"),
            # These are views of its table, and there may be very many.
            "IndexedTableMixin": adapters.all_but("_batches"),
        }
    ),
    "fsspec": Library(threads="fsspecIO", ignored={"fsspec.asyn": "loop iothread _lock"}),
    "tokenizers": Library(
        adapters={"Tokenizer": adapters.visit_tokenizer, "AddedToken": adapters.visit_added_token}
    ),
    "lmdb": Library(
        adapters={
            "Environment": adapters.visit_lmdb_environment,
            "Transaction": adapters.visit_lmdb_transaction,
            **_constants("_Database"),
        }
    ),
    "zarr": Library(threads="zarr_ asyncio_", ignored={"zarr.core.sync": "*"}),
    "dask": Library(
        threads="dask.",
        ignored={
            "dask.threaded": "default_pool pools main_thread register",
            "dask._task_spec": "_anom_count",
        },
    ),
}
# By the name of a base class, the adapters that are used only for comparing by value.
BY_VALUE: dict[str, Visitor] = {
    "monai.data.image_reader.ImageReader": adapters.visit_part_of_monai,
    "monai.transforms.inverse.TraceableTransform": adapters.visit_part_of_monai,
    "builtins.memoryview": buffers.visit_view,
    "numpy.void": buffers.visit_record,
    "builtins.ImagingCore": adapters.visit_pixels,
    "sqlite3.Connection": adapters.visit_database,
    **{f"builtins.dict_{it}": adapters.visit_view_of_dict for it in ("keys", "values", "items")},
    **{f"_ctypes.{it}": buffers.visit_c_data for it in ("Array", "Structure", "_SimpleCData")},
    "_ctypes._Pointer": adapters.visit_hidden,
    "multiprocessing.synchronize.Semaphore": adapters.visit_hidden,
}
# Functions of other libraries that run in any process, and cannot show in a batch.
HOUSEKEEPING = frozenset({("jax._src.lib", "_xla_gc_callback")})


@functools.cache
def library_of(module_name: str) -> Library | None:
    package = module_name.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return TRUSTED.get(package)
    package = package.removeprefix("_")  # Its compiled half shares a module's row.
    return None if package in _UNKNOWN_STANDARD else STANDARD.get(package, _only(""))


@functools.cache
def ignored_in(module_name: str) -> frozenset[str]:
    """With "*" if the module, or a package around it, is ignored whole."""
    rows = library.ignored if (library := library_of(module_name)) else {}
    if any(rows[name] == "*" and f"{module_name}.".startswith(f"{name}.") for name in rows):
        return frozenset("*")
    return frozenset(rows.get(module_name, "").split())
