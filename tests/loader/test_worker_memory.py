"""Worker processes use their heap and their Python stack again, with no new page faults."""

import os
import platform

import pytest
from loader_kit import Calls, run_script

import fastloader

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's malloc")

SAMPLE_PAGES = (1 << 20) // 4096

# In a fresh process, since glibc adapts to what has been freed before.
SCRIPT = """
import resource
import fastloader

class Large:
    def __len__(self):
        return 96 * 6

    def __getitem__(self, index):
        return b"x" * ((1 << 20) + index % 2)

def count_faults(samples):
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

if __name__ == "__main__":
    *_, before, after = fastloader.DataLoader(
        Large(), 96, num_workers=1, collate_fn=count_faults, multiprocessing_context={method!r}
    )
    print(after - before)
"""


def faults_of_a_later_batch(folder, method="fork", **settings):
    usual = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    return int(run_script(folder, SCRIPT.format(method=method), env=usual | settings))


@pytest.mark.slow
@needs_glibc
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_later_batch_needs_no_new_pages(tmp_path, method):
    assert faults_of_a_later_batch(tmp_path, method) < 4 * SAMPLE_PAGES


@pytest.mark.slow
@needs_glibc
@pytest.mark.parametrize(
    "settings", [{"MALLOC_TRIM_THRESHOLD_": "0"}, {"GLIBC_TUNABLES": "glibc.malloc.top_pad=0"}]
)
def test_the_users_own_tuning_is_left_alone(tmp_path, settings):
    assert faults_of_a_later_batch(tmp_path, **settings) > 48 * SAMPLE_PAGES


def faults_of_calls_at_every_depth(_):
    import resource

    def descend(depth):
        for _ in range(1000):
            stay(0, 0, 0, 0, 0, 0, 0, 0)
        return depth and descend(depth - 1)

    def stay(a, b, c, d, e, f, g, h):
        pass

    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    descend(400)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@pytest.mark.posix
def test_a_call_in_a_worker_costs_no_page_fault_at_any_depth():
    dataset = Calls(faults_of_calls_at_every_depth, 2)
    assert list(fastloader.DataLoader(dataset, None, num_workers=1))[1] < 500
