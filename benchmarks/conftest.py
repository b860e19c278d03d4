import functools
import json
import os

import pytest
import report
from harness import run_rounds

# Otherwise asking whether there is a GPU would keep the forked contenders from using it.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

_measured = {}


def pytest_addoption(parser):
    parser.addoption("--results", help="write the measurements to this JSON file")


@pytest.fixture
def compare(pytestconfig):
    """`compare(workload, (function, names), ...)` times `function(clock, name)` for each name."""

    def run(workload, *groups, rounds=5):
        contenders = {
            name: functools.partial(_call, function, name)
            for function, names in groups
            for name in ([names] if isinstance(names, str) else names)
        }
        if not (rows := run_rounds(contenders, rounds)):
            pytest.skip("no contender can run here")
        _measured[workload] = rows
        if path := pytestconfig.getoption("--results", None):  # Now, in case the run is stopped.
            with open(path, "w") as file:
                json.dump({"machine": report.machine(), "workloads": _measured}, file)

    return run


def _call(function, name, clock):
    function(clock, name)


def pytest_terminal_summary(terminalreporter):
    if _measured:
        grouped = report.workloads(_measured)
        writers = report.figures, report.ratios, report.projects, report.cached, report.advice
        tables = (write(grouped) for write in writers)
        terminalreporter.write_line("\n\n".join(it for it in tables if it.count("\n") > 1))
