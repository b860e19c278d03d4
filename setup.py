"""Builds the extension. It needs a C++17 compiler and does not link libtorch.

FASTLOADER_POSIX=1 builds the portable implementation of csrc/os/os.h on Linux too.
FASTLOADER_WERROR=1 makes warnings in our own sources errors.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

if sys.platform == "win32":
    sys.exit(
        "fastloader does not run on Windows: it needs POSIX shared memory and processes. "
        "Install it under WSL 2, or keep torch.utils.data.DataLoader."
    )


def package_folder(name: str) -> Path:
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        sys.exit(f"Building fastloader needs {name}. `pip install .` fetches it.")
    return Path(spec.origin).parent


NANOBIND = package_folder("nanobind")
BLOSC2 = package_folder("blosc2")
CODEC_ARCHIVE = next(BLOSC2.glob("lib*/libblosc2.a"), None)  # Blosc, zstd, LZ4 and zlib-ng.

flags = ["-std=c++17", "-O3", "-g0", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing"]
# A fused multiply-add would round differently from NumPy, which is the oracle for Convert.
flags += ["-ffp-contract=off"]
for headers in (NANOBIND / "include", NANOBIND / "ext/robin_map/include", BLOSC2 / "include"):
    flags += ["-isystem", str(headers)]
warnings = ["-Wall", "-Wextra"] + ["-Werror"] * (os.environ.get("FASTLOADER_WERROR") == "1")

macros = []
if os.environ.get("FASTLOADER_POSIX") == "1":
    macros.append(("FASTLOADER_POSIX", "1"))
if CODEC_ARCHIVE:
    macros.append(("FASTLOADER_HAS_BLOSC2", "1"))
else:
    print("fastloader: libblosc2.a not found; its codecs will be read in Python", file=sys.stderr)


class ParallelBuild(build_ext):
    """Compiles the sources side by side; setuptools only does that for whole extensions."""

    def build_extension(self, ext: Extension) -> None:
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources, extra_postargs, **options):
            def compile_one(source):
                ours = warnings if source.startswith("csrc") else []
                return compile_serially([source], extra_postargs=extra_postargs + ours, **options)

            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
                return [path for paths in threads.map(compile_one, sources) for path in paths]

        self.compiler.compile = compile_in_parallel
        ext.sources.append(str(NANOBIND / "src/nb_combined.cpp"))
        super().build_extension(ext)


setup(
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=[
        Extension(
            "fastloader._core",
            sources=sorted(str(path) for path in Path("csrc").rglob("*.cpp")),
            depends=sorted(str(path) for path in Path("csrc").rglob("*.h")),
            include_dirs=["csrc"],
            define_macros=macros,
            extra_compile_args=flags,
            extra_objects=[str(CODEC_ARCHIVE)] if CODEC_ARCHIVE else [],
            # Another extension in the process may carry other versions of the same codecs.
            extra_link_args=["-pthread", "-ldl", "-Wl,--exclude-libs,ALL"]
            if sys.platform == "linux"
            else [],
            language="c++",
        )
    ],
)
