"""Builds the native kernel, once for each instruction set. The install goes on if that fails."""

import importlib.util
import os
import platform
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("tljax/native/src")
FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fno-strict-aliasing", "-pthread"]
WARNINGS = ["-Wall", "-Wextra"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86_SETS = {
    "avx2": AVX2,
    "avxvnni": [*AVX2, "-mavxvnni"],
    "avx512": AVX512,
    "avx512vnni": [*AVX512, "-mavx512vnni"],
}
ARM_SETS = {"neondot": ["-march=armv8.2-a+dotprod"], "neoni8mm": ["-march=armv8.2-a+dotprod+i8mm"]}
SETS_BY_MACHINE = {"x86_64": X86_SETS, "aarch64": ARM_SETS, "arm64": ARM_SETS}
# Python may be built for macOS 10.9, whose C++ library lacks parts of C++17. jaxlib needs 11 too.
PLATFORM_FLAGS = ["-mmacosx-version-min=11.0"] if sys.platform == "darwin" else []


class BuildLibraries(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = os.cpu_count()

    def build_extension(self, ext: Extension) -> None:
        # The libraries share a source file, so each needs its own name for the object.
        unit = Path(self.build_temp, f"{ext.name}.cc")
        unit.parent.mkdir(parents=True, exist_ok=True)
        unit.write_text('#include "handlers.cc"\n')
        ext.sources = [str(unit)]
        super().build_extension(ext)


def compile_flags(name: str) -> list[str]:
    """The flags for one instruction set. The scripts that check other builds use them too."""
    jaxlib = Path(importlib.util.find_spec("jaxlib").origin).parent
    instructions = ({"portable": []} | X86_SETS | ARM_SETS)[name]
    return [*FLAGS, *WARNINGS, *PLATFORM_FLAGS, *instructions, "-isystem", str(jaxlib / "include")]


def library(name: str) -> Extension:
    return Extension(
        f"tljax.native._{name}",
        sources=[(SOURCES / "handlers.cc").as_posix()],
        depends=sorted(path.as_posix() for path in SOURCES.iterdir()),
        include_dirs=[str(SOURCES)],
        extra_compile_args=compile_flags(name),
        extra_link_args=["-pthread", *PLATFORM_FLAGS],
        optional=True,
    )


if __name__ == "__main__":
    if sys.platform == "darwin":
        # A universal Python would also give each set's flags to the other processor.
        os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
    instruction_sets = ["portable", *SETS_BY_MACHINE.get(platform.machine(), {})]
    setup(
        ext_modules=[library(name) for name in instruction_sets],
        cmdclass={"build_ext": BuildLibraries},
    )
