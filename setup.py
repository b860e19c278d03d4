"""Builds the extension. It needs a C++17 compiler and does not link libtorch.

FASTLOADER_POSIX=1 builds the portable implementation of csrc/os/os.h on Linux too.
FASTLOADER_WERROR=1 makes warnings in our own sources errors.
FASTLOADER_CXXFLAGS are passed to the compiler last.
FASTLOADER_WINDOWS_LIBRARIES, a folder of import libraries, is how .ci/wheel builds for Windows.
"""

import copy
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def package_folder(name: str) -> Path:
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        sys.exit(f"Building fastloader needs {name}. `pip install .` fetches it.")
    return Path(spec.origin).parent


NANOBIND = package_folder("nanobind")
BLOSC2 = package_folder("blosc2")
HEADERS = [NANOBIND / "include", NANOBIND / "ext/robin_map/include", BLOSC2 / "include"]
IS_MSVC = sys.platform == "win32"
MINGW_LIBRARIES = os.environ.get("FASTLOADER_WINDOWS_LIBRARIES")

# The codecs are Blosc, zstd, LZ4 and zlib-ng. Neither compiler may fuse a multiply and an add,
# which would round differently from NumPy, the oracle for Convert.
if IS_MSVC:
    flags = ["/std:c++17", "/EHsc", "/utf-8", "/bigobj", "/fp:precise", "/Zc:preprocessor"]
    flags += [f"/I{folder}" for folder in HEADERS]
    warnings, link_flags = [], []
    codecs = list(BLOSC2.glob("lib*/libblosc2.lib"))
else:
    flags = ["-std=c++17", "-O3", "-g0", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing"]
    # No result changes without traps, which keep GCC from vectorising a comparison of floats.
    flags += [
        "-ffp-contract=off",
        "-fno-trapping-math",
        *(f"-isystem{folder}" for folder in HEADERS),
    ]
    warnings = ["-Wall", "-Wextra"] + ["-Werror"] * (os.environ.get("FASTLOADER_WERROR") == "1")
    # Another extension in the process may carry other versions of the same codecs.
    link_flags = ["-pthread", "-ldl", "-Wl,--exclude-libs,ALL"] if sys.platform == "linux" else []
    codecs = list(BLOSC2.glob("lib*/libblosc2.a"))[:1]
if MINGW_LIBRARIES:
    # GCC spills 32-byte registers as if the stack were aligned for them. On Windows it is not.
    flags += ["-Wa,-muse-unaligned-vector-move", "-DMS_WIN64"]
    link_flags = ["-static", "-s"]
    codecs = sorted(Path(MINGW_LIBRARIES).iterdir())
flags += os.environ.get("FASTLOADER_CXXFLAGS", "").split()

macros = []
if os.environ.get("FASTLOADER_POSIX") == "1":
    macros.append(("FASTLOADER_POSIX", "1"))
if codecs:
    macros.append(("FASTLOADER_HAS_BLOSC2", "1"))
else:
    print("fastloader: blosc2 has no archive; its codecs will be read in Python", file=sys.stderr)

other_system = "posix" if IS_MSVC or MINGW_LIBRARIES else "windows"


class ParallelBuild(build_ext):
    """Compiles the sources side by side; setuptools only does that for whole extensions."""

    def build_extension(self, ext: Extension) -> None:
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources, extra_postargs, **options):
            def compile_one(source):
                ours = warnings if source.startswith("csrc") else []
                return compile_serially([source], extra_postargs=extra_postargs + ours, **options)

            first = compile_one(sources[0])  # MSVC sets itself up in the first call.
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
                return sum(threads.map(compile_one, sources[1:]), first)

        self.compiler.compile = compile_in_parallel
        ext = copy.copy(ext)  # Some versions of setuptools refuse an absolute path in the original.
        ext.sources = [*ext.sources, str(NANOBIND / "src/nb_combined.cpp")]
        super().build_extension(ext)


setup(
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=[
        Extension(
            "fastloader._core",
            sources=sorted(
                str(p) for p in Path("csrc").rglob("*.cpp") if other_system not in p.parts
            ),
            depends=sorted(str(path) for path in Path("csrc").rglob("*.h")),
            include_dirs=["csrc"],
            define_macros=macros,
            extra_compile_args=flags,
            extra_objects=[*map(str, codecs)],
            extra_link_args=link_flags,
            language="c++",
        )
    ],
)
