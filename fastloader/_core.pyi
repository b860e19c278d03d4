import enum
from collections.abc import Callable, Sequence
from typing import Annotated, overload

import numpy
from numpy.typing import NDArray

class BatchSource:
    @property
    def field_bytes(self) -> list[int]: ...

CAN_DISCARD: bool = True

SMALL_LEAF_BYTES: int = 32768

class Segment:
    @property
    def address(self) -> int: ...
    @property
    def size_bytes(self) -> int: ...

class PrivateView:
    pass

class Lease:
    @property
    def address(self) -> int: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def segment(self) -> Segment: ...
    def private_view(self) -> PrivateView: ...
    def retire(self) -> None: ...

class Ring:
    @staticmethod
    def create() -> Ring: ...
    @property
    def descriptor(self) -> int: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def evictions(self) -> int: ...
    def holds(self, arg: Segment, /) -> bool: ...
    def pin(self) -> None: ...
    def close(self) -> None: ...

def held_leases() -> int: ...
def gather(target: int, sources: Sequence[int], each_bytes: int) -> None:
    """
    Copies blocks of one size to consecutive places. The caller vouches for them.
    """

def gather_rows(
    target: int,
    target_rows: int,
    row_bytes: int,
    source: int,
    source_rows: int,
    step_bytes: int,
    rows: Annotated[NDArray[numpy.int64], dict(shape=(None,), order="C", writable=False)],
    places: Annotated[NDArray[numpy.int64], dict(shape=(None,), order="C", writable=False)] | None,
) -> bool:
    """
    Copies rows to their places, or in order. Returns false for one out of range.
    """

def view_at(address: int, size_bytes: int, /) -> memoryview:
    """The bytes at an address. The caller keeps them alive."""

class Kind(enum.Enum):
    BEGIN = 0

    REWIND = 1

    SEED = 2

    TASK = 3

    HELP = 4

    PAUSE = 5

    RESUME = 6

    END = 7

    REST = 8

    EXIT = 9

    BATCH = 10

    ERROR = 11

    EXHAUSTED = 12

    NOTE = 13

    DONE = 14

class Timing:
    def __init__(self) -> None: ...
    @property
    def fetch_s(self) -> float: ...
    @fetch_s.setter
    def fetch_s(self, arg: float, /) -> None: ...
    @property
    def collate_s(self) -> float: ...
    @collate_s.setter
    def collate_s(self, arg: float, /) -> None: ...
    @property
    def pack_s(self) -> float: ...
    @pack_s.setter
    def pack_s(self, arg: float, /) -> None: ...
    @property
    def gc_s(self) -> float: ...
    @gc_s.setter
    def gc_s(self, arg: float, /) -> None: ...
    @property
    def cpu_s(self) -> float: ...
    @cpu_s.setter
    def cpu_s(self, arg: float, /) -> None: ...
    @property
    def library_cpu_s(self) -> float: ...
    @library_cpu_s.setter
    def library_cpu_s(self, arg: float, /) -> None: ...
    @property
    def queued_s(self) -> float: ...
    @queued_s.setter
    def queued_s(self, arg: float, /) -> None: ...
    @property
    def files_ahead(self) -> int: ...
    def take_fixed_work(self) -> None: ...
    @property
    def fixed_s(self) -> float: ...
    @property
    def fixed_bytes(self) -> int: ...
    @property
    def batch_bytes(self) -> int: ...
    @batch_bytes.setter
    def batch_bytes(self, arg: int, /) -> None: ...
    @property
    def slowest_s(self) -> float: ...
    @property
    def slowest_at(self) -> int: ...

class Message:
    @property
    def kind(self) -> Kind: ...
    @property
    def position(self) -> int: ...
    @property
    def timing(self) -> Timing: ...
    @property
    def worker(self) -> int: ...
    @property
    def body(self) -> bytes: ...
    def take_slots(self) -> list[Lease]: ...

class Port:
    def __init__(
        self, exchange: int, capacity: int, ring: int, worker: int, owner: int
    ) -> None: ...
    def receive(self, timeout_s: float) -> Message | None: ...
    def next_task(self) -> bytes | None: ...
    def await_turn(self, answered: int, timeout_s: float) -> None: ...
    def acquire(self, size_bytes: int) -> Lease: ...
    def send(
        self, kind: Kind, position: int, body: bytes, slots: Sequence[Lease], timing: Timing
    ) -> None: ...
    @property
    def cancelled(self) -> bool: ...

class Dispatcher:
    def __init__(self, capacity: int, ring: Ring) -> None: ...
    @property
    def descriptor(self) -> int: ...
    def open(self, worker: int) -> int: ...
    def watch(self, worker: int, pid: int) -> None: ...
    def vacate(self, worker: int) -> None: ...
    def local_port(self, arg: int, /) -> Port: ...
    def send(self, arg0: int, arg1: Kind, arg2: int, arg3: bytes, /) -> None: ...
    def collect(self, inbox: list, timeout_s: float) -> list[int]: ...
    def dead_workers(self) -> list[int]: ...
    def began(self, arg: int, /) -> bool: ...
    def sample_at(self, arg: int, /) -> int: ...
    def set_cancelled(self, value: bool) -> None: ...
    def trim_ring_after(self, idle_s: float) -> None: ...
    def ask_to_rest(self) -> None: ...
    def close(self) -> None: ...

class SharedBatch:
    @staticmethod
    def create() -> SharedBatch: ...
    def expect(self, position: int, threads: int) -> None: ...
    @property
    def helped(self) -> int: ...

class NativeWorker:
    def __init__(self, arg0: Dispatcher, arg1: int, arg2: SharedBatch, /) -> None: ...
    def set_source(self, source: BatchSource | None) -> None: ...
    def join(self) -> None: ...

def fetch_samples(
    dataset: object | None,
    indices: object | None,
    samples: list,
    timing: Timing,
    port: Port | None,
    load: object | None = None,
) -> bool: ...
def time_collection(phase: str, info: object) -> None: ...
def queued_s() -> float: ...
def collected_s() -> float: ...
def clock_without_gc() -> float: ...

class Permutation:
    def __init__(self, size: int, seed: int) -> None: ...
    def take(self, count: int, step: int = 1) -> list[int]: ...

def as_int64(numbers: list) -> bytearray | None:
    """Their bytes, or None unless all are plain ints that fit."""

def exit_with(pid: int) -> None: ...
def process_alive(pid: int) -> bool: ...
def yield_to_waker() -> None: ...
def is_own_descriptor(number: int) -> bool: ...

class Descriptor:
    def fileno(self) -> int: ...
    def release(self) -> int: ...

def make_pipe() -> tuple[Descriptor, Descriptor]: ...
def duplicate(number: int) -> Descriptor: ...
def growth_limit_bytes() -> int: ...
def empty_shared_memory(label: str) -> Descriptor: ...
def stack(samples: object, target: object, exchange_api: object) -> bool:
    """
    torch.stack into a dense target, if that is no more than a copy. Returns whether.
    """

class LeafMemory:
    @overload
    def __init__(self, size_bytes: int) -> None: ...
    @overload
    def __init__(self, buffer: object, offset: int, size_bytes: int) -> None: ...
    @staticmethod
    def at(address: int, size_bytes: int) -> LeafMemory | None: ...
    @property
    def has_own_pages(self) -> bool: ...
    @property
    def twin(self) -> object: ...
    def share(self, twin: object, file: int, file_data: int) -> None:
        """
        Maps the file of `twin`, a shared storage of the same size, here. If it can.
        """

def scatter(source: bytes, start: int, extents: Sequence[tuple[int, int]]) -> list:
    """Copies each (offset, size) after `start` into a LeafMemory of its own."""

class Aspect(enum.Enum):
    INSTANCE = 0

    LIST = 1

    TUPLE = 2

    DICT = 3

    SET = 4

    CELL = 5

    HELD = 6

    SELF = 7

    FUNCTION = 8

    NAME = 9

    ITEMS = 10

    NAMESPACE = 11

    VALUE = 12

class TypeLayout:
    def __init__(
        self,
        *,
        is_constant: bool = False,
        is_instance: bool = False,
        has_dict: bool = False,
        is_visited: bool = False,
        content: Aspect | None = None,
        slots: tuple = (),
    ) -> None: ...

class Tape:
    def __init__(
        self,
        layout_of: object,
        bookkeeping: object,
        missing: object,
        budget_s: float,
        most_nodes: float,
    ) -> None: ...
    def advance(self) -> list[int]: ...
    def add(
        self, node: int, aspect: Aspect, read: object | None, flags: int, followed: object | None
    ) -> int: ...
    def spend(self, seconds: float, node: int) -> bool: ...
    def allow(self, seconds: float) -> None: ...
    def renew(self, entry: int) -> int: ...
    def release(self) -> bool: ...
    def retake(self) -> bool: ...
    def mark(self, node: int) -> None: ...
    def reach(self, entry: int, is_strict: bool) -> list[tuple[int, bool]]: ...
    def glance(self, entry: int) -> int: ...
    def digests(self) -> list[int]: ...
    def fingerprint(self, describe: Callable) -> int: ...
    def next_change(self, start: int, skipped_flags: int, required_flags: int) -> int | None: ...
    def first_difference(self, other: Tape) -> int | None: ...
    def items(self, entry: int, with_nodes: bool) -> list: ...
    def item_constant(self, entry: int, place: int) -> object: ...
    def at(self, node: int) -> object: ...
    def type_at(self, node: int) -> type: ...
    def source(self, node: int) -> tuple[int, int]: ...
    def contains(self, object: object | None) -> bool: ...
    def node_of(self, arg: int, /) -> int: ...
    def aspect_of(self, arg: int, /) -> Aspect: ...
    def count_of(self, arg: int, /) -> int: ...
    def __len__(self) -> int: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def cost_s(self) -> float: ...

    PARENT_ONLY: int = 1

    SLOW: int = 2

    TRUSTED: int = 8

def digest_at(address: int, size_bytes: int, threads: int) -> int:
    """The caller keeps the bytes alive."""

def set_call_listener(listener: object) -> None:
    """It gets the code and its globals."""

def pause_call_listener(is_paused: bool) -> bool:
    """For the calling thread. Returns whether it was paused."""

class CallLog:
    """A context that notes each new call of its thread."""

    def __init__(self, before_first_run: Callable) -> None:
        """It gets the code and its globals, and must not hold the log."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    @property
    def functions(self) -> list:
        """Each piece of code, with its globals."""

    @property
    def compiled(self) -> list:
        """Each name, with the module that called it."""

def set_frame_hook(is_wanted: bool) -> bool:
    """Returns whether that was possible."""

def has_frame_hook() -> bool: ...
def note_start(done: object, code: object, offset: object) -> object:
    """For sys.monitoring, whose DISABLE is to be `done`."""

class FileChanged(OSError):
    pass

class Storage:
    def version(self, arg: bytes, /) -> int: ...
    @property
    def is_slow(self) -> bool: ...

def local_storage() -> Storage: ...

class LibraryFiles(Storage):
    def __init__(self, opened: bytes, version: int) -> None: ...
    def borrow(self, descriptor: int) -> None: ...

CAN_BORROW_DESCRIPTORS: bool = True

def version_of_descriptor(descriptor: int, path: bytes, may_wait: bool = False) -> int: ...
def is_settled(version: int) -> bool: ...
def have_same_stamps(one: int, other: int) -> bool: ...
def versions(storage: Storage, names: Sequence[bytes]) -> list[int]: ...

class Staging:
    def __init__(
        self, folder: bytes, index_descriptor: int, blocks_descriptor: int, ring_bytes: int
    ) -> None: ...
    @property
    def last_error(self) -> int: ...

class SlowStorage(Storage):
    def __init__(self, backend: object | None, staging: Staging | None) -> None:
        """With no backend, names are paths."""

    def refresh(self) -> None: ...
    def version_and_size(self, name: bytes) -> tuple[int, int]: ...
    def read_bytes(self, name: bytes, version: int, offset: int, size_bytes: int) -> bytearray: ...

class Codec(enum.Enum):
    ZLIB = 0

    GZIP = 1

    DEFLATE = 2

    ZSTD = 3

    LZ4_SIZED = 4

    LZ4_HDF5 = 5

    BLOSC = 6

    BLOSC2_FRAME = 7

    LZF = 8

    SHUFFLE = 9

    FLETCHER32 = 10

    CRC32C = 11

    EXPECT_CRC32 = 12

    BROTLI = 13

    BZIP2 = 14

    SNAPPY = 15

    XZ = 16

    CAST = 17

    DELTA = 18

    SCALE_OFFSET = 19

def load_libdeflate(arg: bytes, /) -> bool: ...
def load_brotli(arg: bytes, /) -> bool: ...
def set_fallback_decoder(arg: Callable, /) -> None: ...
def codec_is_available(arg: Codec, /) -> bool: ...
def library_symbol(arg0: bytes, arg1: str, /) -> int: ...

class SharedBlock:
    def __init__(self, arg0: int, arg1: bool, /) -> None: ...
    @staticmethod
    def from_descriptor(arg0: int, arg1: int, /) -> SharedBlock: ...
    @property
    def size_bytes(self) -> int: ...
    @property
    def descriptor(self) -> int: ...
    def words(self) -> Annotated[NDArray[numpy.uint64], dict(shape=(None,))]: ...

class Counters:
    @staticmethod
    def private() -> Counters: ...
    @staticmethod
    def in_block(arg0: SharedBlock, arg1: int, /) -> Counters: ...
    def totals(self) -> list[int]: ...
    def add_uncached(self, arg0: int, arg1: int, /) -> None: ...
    def next_generation(self) -> int: ...

COUNTERS_BYTES: int = 64

class ChunkCache:
    def __init__(
        self, block: SharedBlock, capacity_bytes: int, has_memory: bool = True
    ) -> None: ...
    @staticmethod
    def block_bytes(capacity_bytes: int, has_memory: bool = True) -> int: ...
    def limit_kept(self, arg: int, /) -> None: ...
    @property
    def kept_bytes(self) -> int: ...
    def grow_budget(self, arg: int, /) -> None: ...
    def clear(self, budget_bytes: int) -> None: ...
    def set_crowded(self, arg: bool, /) -> None: ...
    @property
    def waits_given_up(self) -> int: ...
    @property
    def capacity_bytes(self) -> int: ...
    @property
    def budget_bytes(self) -> int: ...

def stop_reading_ahead() -> None: ...

class Scalar(enum.Enum):
    OPAQUE = 0

    BOOL = 1

    INT8 = 2

    INT16 = 3

    INT32 = 4

    INT64 = 5

    UINT8 = 6

    UINT16 = 7

    UINT32 = 8

    UINT64 = 9

    FLOAT16 = 10

    FLOAT32 = 11

    FLOAT64 = 12

class Element:
    def __init__(self, scalar: Scalar, size_bytes: int, swap_bytes: int) -> None: ...

class Conversion:
    def __init__(
        self,
        output: Element,
        scale: Sequence[float],
        offset: Sequence[float],
        fill_nan: float | None,
        channels_first: bool,
        missing: Sequence[float] = [],
        works_in_float32: bool = False,
    ) -> None: ...

class Operation:
    pass

class ConvertOperation(Operation):
    def __init__(
        self, input: Element, conversion: Conversion, shape: Sequence[int], channel_axis: int = -1
    ) -> None: ...

class Chain:
    def __init__(self, input_bytes: int, operations: Sequence[Operation]) -> None: ...
    def run(self, arg0: object, arg1: int, arg2: object, /) -> None: ...

class Layout:
    def __init__(
        self,
        name: bytes,
        identity: bytes,
        shape: Sequence[int],
        chunk_shape: Sequence[int],
        strides: Sequence[int],
        header_bytes: int,
        element: Element,
        fill: bytes,
        stages: Sequence[tuple[Codec, int | tuple[str, str, float, float]]],
    ) -> None: ...

class ChunkMap:
    pass

INDEX_NOT_READY: str = "the list of its chunks was still being made"

def table_map(
    layout: Layout, storage: Storage, file: bytes, version: int, table: object, read: object | None
) -> ChunkMap: ...
def zarr_map(
    layout: Layout,
    storage: Storage,
    metadata_file: bytes,
    version: int,
    prefix: bytes,
    separator: str,
    is_scalar: bool,
    chunks_per_shard: Sequence[int],
    index_at_end: bool,
    index_has_checksum: bool,
    read: object | None,
) -> ChunkMap: ...
def library_map(arg0: Layout, arg1: Callable, arg2: Counters, /) -> ChunkMap: ...
def memory_map(arg0: Layout, arg1: int, arg2: object, /) -> ChunkMap: ...
def list_hdf5_chunks(
    arg0: bytes, arg1: int, arg2: Sequence[int], arg3: Sequence[int], arg4: int, arg5: object, /
) -> bool: ...
def set_table_state(arg0: object, arg1: int, /) -> None: ...

class JoinedArray:
    def __init__(
        self, parts: Sequence[ChunkMap], cache: ChunkCache | None, keeps_all: bool
    ) -> None: ...

class ArrayField:
    def __init__(
        self, array: JoinedArray, shape: Sequence[int], chain: Chain, overlap: bool
    ) -> None: ...

class ArraySource(BatchSource):
    def __init__(
        self,
        fields: Sequence[ArrayField],
        counts: Sequence[int],
        steps: Sequence[int],
        origin: Sequence[int],
        counters: Counters,
    ) -> None: ...
    def announce(
        self,
        arg0: Annotated[
            NDArray[numpy.int64], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
        arg1: Annotated[
            NDArray[numpy.int64], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
        /,
    ) -> int: ...
    def retire(self, arg: int, /) -> None: ...
    def read(
        self,
        arg0: Annotated[
            NDArray[numpy.int64], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
        arg1: list,
        /,
    ) -> None: ...
    def read_one(self, arg0: int, arg1: list, /) -> None: ...

class FileSource(BatchSource):
    def __init__(
        self, arg0: Storage, arg1: Sequence[bytes], arg2: bytes, arg3: Chain, arg4: Counters, /
    ) -> None: ...
    def read(
        self,
        arg0: Annotated[
            NDArray[numpy.int64], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
        arg1: list,
        /,
    ) -> None: ...

class ConcatSource(BatchSource):
    def __init__(self, arg0: Sequence[BatchSource], arg1: Sequence[int], /) -> None: ...

def member_map(
    whole: ChunkMap,
    offset: int,
    element: Element,
    inner_shape: Sequence[int],
    conversion: Conversion | None,
) -> ChunkMap: ...
def sparse_map(arg0: Layout, arg1: ChunkMap, arg2: ChunkMap, arg3: object, /) -> ChunkMap: ...
def runs_of(arg: object, /) -> Annotated[NDArray[numpy.int64], dict(shape=(None, 4))]: ...
def compose_runs(
    arg0: Annotated[
        NDArray[numpy.int64], dict(shape=(None, 4), order="C", device="cpu", writable=False)
    ],
    arg1: Annotated[
        NDArray[numpy.int64], dict(shape=(None, 4), order="C", device="cpu", writable=False)
    ],
    /,
) -> Annotated[NDArray[numpy.int64], dict(shape=(None, 4))]: ...

class Tile:
    def __init__(
        self,
        arg0: JoinedArray,
        arg1: Sequence[int],
        arg2: Sequence[int],
        arg3: Sequence[
            Annotated[
                NDArray[numpy.int64], dict(shape=(None, 4), order="C", device="cpu", writable=False)
            ]
        ],
        /,
    ) -> None: ...

class TiledArray:
    def __init__(
        self, shape: Sequence[int], element_bytes: int, tiles: Sequence[Tile], overlap: bool
    ) -> None: ...
    def read(self, picks: list, output: object, counters: Counters) -> None: ...

class SamplePlaces:
    def __init__(
        self,
        episodes: Annotated[
            NDArray[numpy.int64], dict(shape=(None, 4), order="C", device="cpu", writable=False)
        ],
        counts: Sequence[int],
        strides: Sequence[int],
        runs: Sequence[
            Sequence[
                Annotated[
                    NDArray[numpy.int64],
                    dict(shape=(None, 4), order="C", device="cpu", writable=False),
                ]
            ]
        ],
        is_cropped: Sequence[bool],
        random_window: Sequence[int],
    ) -> None: ...
    def select(self, arg0: int, arg1: int, arg2: int, arg3: int, arg4: int, /) -> list: ...

class SelectionField:
    def __init__(self, arg0: TiledArray, arg1: int, arg2: Chain, /) -> None: ...

class SelectionSource(BatchSource):
    def __init__(
        self, arg0: Sequence[SelectionField], arg1: SamplePlaces, arg2: Counters, /
    ) -> None: ...
    def announce(
        self,
        arg0: Annotated[
            NDArray[numpy.int64], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
        arg1: Annotated[
            NDArray[numpy.int64], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
        /,
    ) -> int: ...
    def retire(self, arg: int, /) -> None: ...
    def read(
        self,
        arg0: Annotated[
            NDArray[numpy.int64], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
        arg1: list,
        arg2: int,
        arg3: int,
        arg4: int,
        /,
    ) -> None: ...

class ColumnEncoding(enum.Enum):
    BYTES = 0

    BARE_ARRAY = 1

    SHAPED_ARRAY = 2

    TAGGED_ARRAY = 3

    PICKLE = 4

class RecordColumn:
    def __init__(
        self,
        name: str,
        position: int,
        encoding: ColumnEncoding,
        dtype: str,
        item_bytes: int,
        shape: Sequence[int],
        window: int,
    ) -> None: ...

class RecordSchema:
    def __init__(self, stored_sizes: Sequence[int], columns: Sequence[RecordColumn]) -> None: ...

class ArrayRecordIndex:
    def __init__(self, storage: Storage, name: bytes, version: int, file_bytes: int) -> None: ...
    @property
    def records(self) -> int: ...
    def __getstate__(self) -> tuple[bytes, bool]: ...
    def __setstate__(self, arg: tuple[bytes, bool], /) -> None: ...

class ShardFile:
    def __init__(
        self,
        storage: Storage,
        name: bytes,
        index_name: bytes,
        index_version: int,
        schema: RecordSchema,
    ) -> None: ...

class RecordShard:
    pass

class MdsShard(RecordShard):
    def __init__(
        self, file: ShardFile, records: int, raw_bytes: int, codec: Codec | None, stored_bytes: int
    ) -> None: ...

class TableShard(RecordShard):
    def __init__(
        self,
        file: ShardFile,
        spans: object,
        text: object,
        raw_bytes: int,
        codec: Codec | None,
        stored_bytes: int,
    ) -> None: ...

class ArrayRecordShard(RecordShard):
    def __init__(self, file: ShardFile, index: ArrayRecordIndex) -> None: ...

class RecordGrouping:
    @property
    def starts(self) -> bytes: ...
    @property
    def largest_bytes(self) -> int: ...
    @property
    def total_bytes(self) -> int: ...
    @property
    def needs_whole_groups(self) -> bool: ...
    @property
    def table_bytes(self) -> int: ...

class RecordReader:
    def __init__(self, shards: Sequence[RecordShard], counters: Counters) -> None: ...
    def announce(
        self,
        arg0: Annotated[
            NDArray[numpy.int64], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
        arg1: Annotated[
            NDArray[numpy.int64], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
        /,
    ) -> int: ...
    def retire(self, arg: int, /) -> None: ...
    def use_cache(self, cache: ChunkCache, keeps_single_records: bool) -> None: ...
    def grouping(self) -> RecordGrouping: ...
    def read(self, indices: Sequence[int], seed: int) -> list: ...

class RecordField:
    def __init__(self, dtype: str, shape: Sequence[int], chain: Chain | None) -> None: ...

class RecordSource(BatchSource):
    def __init__(self, reader: RecordReader, fields: Sequence[RecordField]) -> None: ...

SLOW_FILE_S: float = 0.0005

OPEN_FILES_STAY: bool = False

class Diversion:
    def __init__(self, function: object, hook_for: Callable) -> None: ...
    def close(self) -> None: ...

class DrivePace:
    def __init__(self) -> None: ...
    def note(self, waited_s: float) -> None: ...
    @property
    def is_slow(self) -> bool: ...

class FilesAhead:
    def __init__(self, paths: list, holds: bool, pace: DrivePace) -> None: ...
    def take(self, path: bytes) -> Descriptor | None: ...
    @property
    def has_begun_all(self) -> bool: ...
    def close(self) -> None: ...

class ZipSource(BatchSource):
    def __init__(self, sources: Sequence[BatchSource], owners: Sequence[int]) -> None: ...

class MemoryRows(BatchSource):
    def __init__(self, buffer: object, rows: int, row_bytes: int) -> None: ...

class PythonBytes(BatchSource):
    def __init__(self, arg: Callable, /) -> None: ...

class WholeFiles(BatchSource):
    pass

class LabelledFiles:
    def __init__(self, samples: list, folder: bytes) -> None: ...
    def is_of(self, arg: list, /) -> bool: ...
    @property
    def pairs(self) -> list: ...
    @property
    def files(self) -> BatchSource: ...
    @property
    def classes(self) -> BatchSource: ...

class Found:
    @property
    def address(self) -> int: ...
    @property
    def size_bytes(self) -> int: ...

class Shelf:
    def __init__(
        self,
        memory: ChunkCache,
        counters: Counters,
        disk_index: ChunkCache | None = None,
        disk_handle: int = -1,
    ) -> None: ...
    def find(self, name: bytes, group: int) -> Found | None: ...
    def has(self, name: bytes, group: int) -> bool: ...
    def put(self, name: bytes, group: int, parts: list) -> bool: ...
    def count_miss(self, size_bytes: int, is_kept: bool) -> None: ...
    def release(self, group: int, may_be_found: bool) -> None: ...

def with_palette(elements: object, element_bytes: int, lanes: int) -> bytes | None: ...
def expand_palette(
    coded: object, element_bytes: int, lanes: int, address: int, size_bytes: int
) -> None: ...

class Filter(enum.Enum):
    BILINEAR = 0

    BICUBIC = 1

    LANCZOS = 2

    BOX = 3

    HAMMING = 4

    MKS2013 = 5

    MKS2021 = 6

class Rounding(enum.Enum):
    PILLOW = 0

    TORCH = 1

class PadMode(enum.Enum):
    CONSTANT = 0

    EDGE = 1

    REFLECT = 2

    SYMMETRIC = 3

class ImageLibrary(enum.Enum):
    V1 = 0

    V2 = 1

    TIMM = 2

class PassOrder(enum.Enum):
    NEVER = 0

    IF_VERY_TALL = 1

    IF_IT_SHRINKS_MORE = 2

class ImageSize:
    def __init__(self, width: int, height: int) -> None: ...
    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...

class RandomResizedCrop:
    def __init__(
        self,
        arg0: ImageLibrary,
        arg1: ImageSize,
        arg2: Sequence[float],
        arg3: Sequence[float],
        arg4: Sequence[float],
        arg5: Sequence[Filter],
        arg6: Rounding,
        /,
    ) -> None: ...

class Resize:
    def __init__(
        self, arg0: ImageSize, arg1: int, arg2: int, arg3: Filter, arg4: Rounding, /
    ) -> None: ...

class CenterCrop:
    def __init__(self, arg: ImageSize, /) -> None: ...

class RandomCrop:
    def __init__(
        self,
        arg0: ImageLibrary,
        arg1: ImageSize,
        arg2: Sequence[int],
        arg3: bool,
        arg4: PadMode,
        arg5: Sequence[int],
        /,
    ) -> None: ...

class RandomFlip:
    def __init__(self, arg0: bool, arg1: float, /) -> None: ...

class LibraryTraits:
    def __init__(
        self, vertical_first: PassOrder, uniform_is_fused: bool, uniform_wraps: bool, exp: Callable
    ) -> None: ...

class UnusualImage(Exception):
    pass

class Libjpeg:
    @staticmethod
    def find(arg: bytes, /) -> Libjpeg | None: ...

class Packing(enum.Enum):
    GREY = 0

    COLOUR_PLANES = 1

    RGB = 2

    RGBX = 3

class Bitmap:
    def __init__(self, arg0: ImageSize, arg1: Packing, /) -> None: ...
    @property
    def size(self) -> ImageSize: ...
    @property
    def packing(self) -> Packing: ...

def find_pillows_layout(core: object, size: ImageSize) -> bool: ...

class JpegFile:
    def __init__(self, arg0: bytes, arg1: Libjpeg, arg2: int, /) -> None: ...
    @property
    def size(self) -> tuple[int, int]: ...
    def decode_into(self, arg: object, /) -> None: ...
    def on_shelf(self, shelf: Shelf, group: int) -> JpegFile:
        """Gives the same file, whose pixels are kept there."""

    @property
    def is_grey(self) -> bool: ...
    @property
    def has_several_scans(self) -> bool: ...

class Moves:
    def __init__(self, arg0: int, arg1: int, /) -> None: ...
    @property
    def size(self) -> tuple[int, int]: ...
    @property
    def pads(self) -> bool: ...
    def __len__(self) -> int: ...
    def needed(self) -> list[int]: ...
    def cropped(self, arg0: int, arg1: int, arg2: int, arg3: int, /) -> Moves: ...
    def flipped(self, arg: bool, /) -> Moves: ...
    def resized(
        self, arg0: int, arg1: int, arg2: Filter, arg3: PassOrder, arg4: Sequence[float], /
    ) -> Moves: ...
    def then(self, arg: Moves, /) -> Moves: ...

def render_image(arg0: Moves, arg1: object | JpegFile, arg2: object, /) -> None: ...
def transform_affine(
    arg0: object, arg1: Sequence[float], arg2: int, arg3: int, arg4: object, /
) -> None: ...
def blend(arg0: object, arg1: object, arg2: float, arg3: object, /) -> None: ...
def gaussian_blur(arg0: object, arg1: float, arg2: float, arg3: object, /) -> None: ...
def grey_to_rgb(arg0: object, arg1: object, /) -> None: ...
def hsv_to_rgb(arg0: object, arg1: object, /) -> None: ...
def rgb_to_grey(arg0: object, arg1: object, /) -> None: ...
def rgb_to_hsv(arg0: object, arg1: object, /) -> None: ...
def convolve(
    arg0: object, arg1: Sequence[float], arg2: float, arg3: float, arg4: object, /
) -> None: ...
def histogram(arg: object, /) -> list[int]: ...
def look_up(arg0: object, arg1: bytes, arg2: object, /) -> None: ...
def packed(arg: object, /) -> bytes: ...
def first_pixel(arg: object, /) -> int: ...
def bytes_to_floats(arg0: int, arg1: int, arg2: int, /) -> None: ...
def normalise(
    arg0: int, arg1: int, arg2: Sequence[float], arg3: Sequence[float], arg4: bool, arg5: int, /
) -> None: ...
def run_kernels_portably(arg: bool, /) -> None: ...

class Drawn:
    @property
    def moves(self) -> Moves: ...
    @property
    def words(self) -> tuple[int, int]: ...
    @property
    def last_words(self) -> tuple[int, int]: ...

class ImageRecipe:
    def __init__(
        self,
        steps: Sequence[RandomResizedCrop | Resize | CenterCrop | RandomCrop | RandomFlip],
        channels: int,
        is_planar: bool,
        table: bytes,
        traits: LibraryTraits,
        libjpeg: Libjpeg | None,
        most_pixels: int,
    ) -> None: ...
    def draw(
        self,
        input: ImageSize,
        torch_state: Annotated[
            NDArray[numpy.uint8], dict(shape=(None,), order="C", device="cpu", writable=False)
        ]
        | None,
        python_state: tuple | None,
    ) -> Drawn: ...
    def render(self, arg0: Moves, arg1: object | JpegFile, arg2: int, arg3: int, /) -> None: ...

class ImageField:
    @staticmethod
    def of_files(arg0: ImageRecipe, arg1: ImageSize, arg2: object, /) -> ImageField: ...
    def keep_on(self, shelf: Shelf, group: int) -> None: ...
    @staticmethod
    def of_pixels(arg0: ImageRecipe, arg1: ImageSize, arg2: Bitmap, /) -> ImageField: ...

class ImagePart:
    def __init__(self, end: int, fields: Sequence[ImageField | None]) -> None: ...

class ImageSource(BatchSource):
    def __init__(
        self,
        inner: BatchSource,
        is_varying: Sequence[bool],
        parts: Sequence[ImagePart],
        group_samples: int,
    ) -> None: ...
    def try_sample(self, arg0: int, arg1: int, /) -> tuple: ...

class Cells:
    """One column of a batch's rows."""

    @property
    def number(self) -> str: ...
    @property
    def shape(self) -> list[int] | None: ...
    @property
    def longest(self) -> int: ...
    @property
    def lengths(self) -> list[int]: ...
    def has_lengths_of(self, other: Cells) -> bool: ...
    def ones(self) -> Cells: ...
    def write(
        self,
        address: int,
        size_bytes: int,
        number: str,
        width: int = -1,
        value: int = 0,
        is_left: bool = False,
    ) -> bool: ...

def cells_of(values: list) -> Cells | None:
    """
    Copies plain ints or plain floats, or lists of either. Gives None for all else.
    """

class ArrowRows:
    """Each method gives None for a null or for damage."""

    def cells(self, column: int) -> Cells | None: ...
    def objects(self, column: int) -> list | None: ...

class ArrowTable:
    def __init__(
        self,
        firsts: Annotated[
            NDArray[numpy.int64], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
        open: Callable,
        most_open: int,
    ) -> None:
        """
        `open(number)` gives a valid record batch, and its two capsules of Arrow's C interface.
        """

    def pick(
        self,
        rows: Annotated[
            NDArray[numpy.int64], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
    ) -> ArrowRows | None:
        """Gives None if a row is out of range."""
