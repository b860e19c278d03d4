"""The words for a worker that died or does not answer."""

from typing import Any

from fastloader.epoch.schedule import Task
from fastloader.pool.base import Pool
from fastloader.pool.failures import short

_FORK_REMEDY = (
    "It may be waiting for a lock or a thread pool that was copied by fork without the thread "
    'behind it. Create that object in the worker, or pass multiprocessing_context="spawn".'
)
_WAITING_FRAMES = ("threading.py", "concurrent/futures", "queue.py", "multiprocessing/pool.py")


def _loading(pool: Pool, task: Task | None, is_stream: bool) -> str:
    if task is None:
        return "had no task"
    if not pool.has_begun(task.worker):
        return "was starting"
    if is_stream:
        return "was reading its stream"
    indices: Any = task.indices
    at = pool.sample_at(task.worker)
    if isinstance(indices, list) and 0 <= at < len(indices):
        return f"was loading sample {short.repr(indices[at])} of the batch {short.repr(indices)}"
    return f"was loading the indices {short.repr(indices)}"


def describe_death(pool: Pool, worker: int, task: Task | None, is_stream: bool) -> str:
    text = f"{pool.describe_death(worker)}, and {_loading(pool, task, is_stream)}."
    if task and not pool.has_begun(worker):
        text += (
            " Its own error is printed above. A script that starts workers without fork must keep "
            'its work under `if __name__ == "__main__":`.'
        )
    stack = pool.stack(worker)
    return f"{text}\n{stack}" if stack else text


def describe_wait(pool: Pool, task: Task, is_stream: bool, is_forked: bool) -> str:
    text = f"Worker {task.worker} {_loading(pool, task, is_stream)}."
    stack = pool.stack(task.worker)
    if stack:
        text += f" Its stack:\n{stack}"
    if is_forked and pool.has_begun(task.worker):
        is_likely = any(frame in stack for frame in _WAITING_FRAMES)
        text += (
            f"\n{_FORK_REMEDY}" if is_likely else f"\nIf that line should be quick: {_FORK_REMEDY}"
        )
    return text
