"""Runs the benchmarks, and writes their tables and charts into the docs.

Each file runs in a process of its own, since a peer's imports and threads would slow the forks of
the others. Naming files runs only those, and keeps the rows that the docs have for the rest.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pages
from harness import data_path

FOLDER = Path(__file__).parent


def main():
    every_file = sorted(FOLDER.glob("test_*.py"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=every_file)
    parser.add_argument("--report-only", action="store_true", help="use the last results")
    args = parser.parse_args()
    status = 0
    for file in [] if args.report_only else args.files:
        results = data_path(f"{file.stem}.json")
        options = ["-q", "--timeout=900", f"--results={results}"]
        status |= subprocess.run([sys.executable, "-m", "pytest", file, *options]).returncode
    if status:
        sys.exit("A benchmark failed, so the docs were left as they are.")
    saved = [path for file in every_file if (path := data_path(f"{file.stem}.json")).exists()]
    is_complete = args.files == every_file and not args.report_only
    runs = [json.loads(path.read_text()) for path in saved]
    pages.write(runs, FOLDER.parent / "docs", keeps_others=not is_complete)


if __name__ == "__main__":
    main()
