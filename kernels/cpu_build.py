"""Builds the CPU kernels: `python -m frugal_opt.kernels.cpu_build`.

The result is a plain shared library that uses neither torch nor Python. setup.py runs this file where torch is not
installed, so it imports only the standard library.
"""

import hashlib
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "cpu"
LIBRARY = Path(__file__).parent / "libfrugal_cpu.so"
COMMAND = "python -m frugal_opt.kernels.cpu_build"

# Fastest first. Only the portable one is built for a processor that is not x86.
VARIANTS = {"avx512": ["-mavx512f", "-mavx2", "-mfma"], "avx2": ["-mavx2", "-mfma"], "portable": []}

# The environment's CXXFLAGS are left out: -march=native would tie a wheel to one CPU, and -ffast-math would lose NaNs.
_FLAGS = [
    *("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
]


class BuildError(RuntimeError):
    """There is no C++ compiler, or it failed."""


def scalars_definition() -> str:
    """The flag that gives cpu/job.h its scalars. This folder lies in the package once installed, and else beside it."""
    above = Path(__file__).parent.parent
    package = above if (above / "specs").is_dir() else above / "frugal_opt"
    return "-DSTEP_SCALARS=" + ",".join(runpy.run_path(str(package / "specs" / "scalars.py"))["StepScalars"]._fields)


def source_digest() -> int:
    """64 bits that tell which sources a library was built from."""
    digest = hashlib.sha256(scalars_definition().encode())
    for path in sorted([*SOURCES.glob("[!.]*.h"), *SOURCES.glob("[!.]*.cpp")]):
        digest.update(path.name.encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return int.from_bytes(digest.digest()[:8], "big")


def build(library: Path = LIBRARY) -> None:
    """Replaces `library` in one move, so that a running process never sees half of it."""
    compiler = [*_compiler(), *_FLAGS, scalars_definition()]
    is_x86 = "__x86_64__" in _run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])
    units = {"dispatch": [f"-DSOURCE_DIGEST={source_digest()}ULL", str(SOURCES / "dispatch.cpp")]}
    for name in VARIANTS if is_x86 else ["portable"]:
        units[name] = [f"-DVARIANT={name}", *VARIANTS[name], str(SOURCES / "steps.cpp")]

    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = {name: os.path.join(folder, f"{name}.o") for name in units}
        list(pool.map(_run, ([*compiler, "-c", *units[name], "-o", objects[name]] for name in units)))
        linked = library.with_name(f".{os.getpid()}.{library.name}")
        drop_unused = "-Wl,-dead_strip_dylibs" if sys.platform == "darwin" else "-Wl,--as-needed"
        try:
            _run([*compiler, "-shared", drop_unused, *objects.values(), "-o", str(linked)])
            linked.replace(library)
        finally:
            linked.unlink(missing_ok=True)


def _compiler() -> list[str]:
    if named := shlex.split(os.environ.get("CXX", "")):
        return named
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError("No C++ compiler was found. Install GCC or Clang, or name one in the environment variable CXX.")


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"The C++ compiler {command[0]!r} cannot be run: {error}") from error
    if done.returncode:
        raise BuildError(f"`{shlex.join(command)}` failed:\n{done.stderr}")
    return done.stdout


if __name__ == "__main__":
    try:
        build()
    except (BuildError, OSError) as failure:
        sys.exit(f"The CPU kernels were not built. {failure}")
    print(f"Built {LIBRARY}")
