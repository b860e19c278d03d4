"""The seconds and counts that a loader adds up."""

import dataclasses
from collections import Counter
from typing import Any


@dataclasses.dataclass(slots=True)
class Totals:
    passes: int = 0
    batches: int = 0

    # The loop's time, in five parts that add up to it.
    startup_s: float = 0.0
    wait_s: float = 0.0
    consumer_s: float = 0.0
    gpu_s: float = 0.0  # In calls to the GPU, inside iter() and next().
    loop_gc_s: float = 0.0  # In Python's collector, likewise.
    first_batch_s: float = 0.0  # The part of wait_s in which a pass's first batch was loaded.

    # The work on batches, summed over workers.
    fetch_s: float = 0.0
    collate_s: float = 0.0
    pack_s: float = 0.0
    gc_s: float = 0.0
    unpack_s: float = 0.0  # On the loop's thread, so also a part of wait_s.
    # Each worker's first batch of a pass, in which a stream fills its buffers.
    opening_batches: int = 0
    opening_s: float = 0.0
    # The part of fetch_s that decoded images alike in every epoch, and the size of what it gave.
    fixed_s: float = 0.0
    fixed_bytes: int = 0
    spans: Counter[Any] = dataclasses.field(default_factory=Counter)  # Parts of fetch_s, in ns.

    # CPU time, of the thread that does the job and of the other threads of its process.
    loop_cpu_s: float = 0.0
    loop_library_cpu_s: float = 0.0
    worker_cpu_s: float = 0.0
    worker_library_cpu_s: float = 0.0
    # The time for which those that do the job had to wait for a CPU. Only Linux tells it.
    loop_queued_s: float = 0.0
    worker_queued_s: float = 0.0

    reads: Counter[str] = dataclasses.field(default_factory=Counter)  # Filled in by the session.

    @property
    def loop_s(self) -> float:
        return self.startup_s + self.wait_s + self.consumer_s + self.gpu_s + self.loop_gc_s

    @property
    def waited_s(self) -> float:
        """For data: all that a faster loader could save."""
        return self.startup_s + self.wait_s + self.loop_gc_s

    @property
    def wait_fraction(self) -> float:
        return self.waited_s / self.loop_s if self.loop_s > 0 else 0.0

    @property
    def work_s(self) -> float:
        return self.fetch_s + self.collate_s + self.pack_s + self.gc_s

    @property
    def cpu_s(self) -> float:
        in_workers_s = self.worker_cpu_s + self.worker_library_cpu_s
        return self.loop_cpu_s + self.loop_library_cpu_s + in_workers_s

    def since(self, earlier: "Totals") -> "Totals":
        """A new one, so `since(Totals())` is a copy."""
        names = (field.name for field in dataclasses.fields(self))
        return Totals(*(getattr(self, name) - getattr(earlier, name) for name in names))

    def with_stream_start_apart(self, workers: int) -> "Totals":
        """What a stream's first batches take beyond the usual is start-up, and not loading."""
        later = self.batches - self.opening_batches
        if later <= 0:
            return self
        usual_s = (self.fetch_s - self.opening_s) / later
        extra_s = max(0.0, self.opening_s - usual_s * self.opening_batches)
        waited_s = min(self.first_batch_s, extra_s / max(1, workers))
        return dataclasses.replace(
            self,
            startup_s=self.startup_s + waited_s,
            wait_s=self.wait_s - waited_s,
            first_batch_s=self.first_batch_s - waited_s,
            fetch_s=self.fetch_s - extra_s,
        )
