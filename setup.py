"""Translate each kernel module once, and compile it once per instruction set.

Switches, as environment variables:

ITCORE_BUILD=avx2,baseline   build only these instruction sets
ITCORE_OPENMP=0              a serial build
ITCORE_ONE_LANE=1            no vector types
ITCORE_CHECKED=1             bounds checks, and guards around the kernels' scratch memory
ITCORE_OPTIMIZATION=1        the compiler's optimization level; by default 3
"""

import os
import platform
import sysconfig
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

CHECKED = os.environ.get("ITCORE_CHECKED") == "1"
ONE_LANE = os.environ.get("ITCORE_ONE_LANE") == "1"
OPTIMIZATION = os.environ.get("ITCORE_OPTIMIZATION", "3")
MSVC = sysconfig.get_platform().startswith("win")
GENERATED = Path("build", "checked-c" if CHECKED else "c")
PORTABLE = {"itcore._cython", "itcore.cpu"}  # these load before the processor is known
INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma", "-mprefer-vector-width=512"],
}


def get_instruction_sets() -> list[str]:
    x86 = platform.machine() == "x86_64" and sysconfig.get_platform().endswith("x86_64")
    if MSVC or ONE_LANE or not x86:
        return ["baseline"]
    return os.environ.get("ITCORE_BUILD", ",".join(INSTRUCTION_SETS)).split(",")


def create_variant(module: Extension, instruction_set: str) -> Extension:
    """Return the module for one instruction set, behind a stub: setuptools names object files after their source."""
    source, name = Path(module.sources[0]), module.name.removeprefix("itcore.")
    stub = source.with_name(f"{source.stem}_{instruction_set}.c")
    if not stub.exists():
        stub.write_text(f'#include "{source.name}"\n')
    return Extension(
        f"itcore._{instruction_set}.{name}",
        [stub.as_posix()],
        depends=[source.as_posix(), "itcore/simd/vec.h"],
        extra_compile_args=list(INSTRUCTION_SETS[instruction_set]),
    )


def create_extensions() -> list[Extension]:
    modules = cythonize(
        [Extension("itcore._cython", [f"{GENERATED.as_posix()}/_cython.c"]), Extension("*", ["itcore/**/*.pyx"])],
        build_dir=GENERATED.as_posix(),
        shared_utility_qualified_name="itcore._cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": CHECKED,
            "initializedcheck": CHECKED,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
            "freethreading_compatible": True,
        },
    )
    kernels = [module for module in modules if module.name not in PORTABLE]
    portable = [module for module in modules if module.name in PORTABLE]
    return portable + [create_variant(module, name) for name in get_instruction_sets() for module in kernels]


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def detect_openmp_flags(self) -> list[str]:
        if os.environ.get("ITCORE_OPENMP") == "0":
            return []
        flags = ["/openmp" if MSVC else "-fopenmp"]
        with tempfile.TemporaryDirectory() as directory:
            probe = Path(directory, "probe.c")
            probe.write_text("#include <omp.h>\nint main(void) { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(probe)], output_dir=directory, extra_postargs=flags)
                self.compiler.link_shared_object(objects, "probe.so", output_dir=directory, extra_postargs=flags)
            except CompileError, LinkError:
                self.warn("this compiler has no OpenMP: itnet will run on one thread")
                return []
        return flags

    def build_extensions(self) -> None:
        openmp = self.detect_openmp_flags()
        # Never -ffast-math: a missing value is a NaN.
        flags = ["/O2"] if MSVC else [f"-O{OPTIMIZATION}", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fno-wrapv"]
        for extension in self.extensions:
            extension.include_dirs.append("itcore/simd")
            extension.define_macros += [("ITCORE_ONE_LANE", str(int(ONE_LANE))), ("ITCORE_CHECKED", str(int(CHECKED)))]
            extension.extra_compile_args = flags + openmp + extension.extra_compile_args
            extension.extra_link_args = [] if MSVC else openmp
        super().build_extensions()

    def copy_extensions_to_source(self) -> None:
        for extension in self.extensions:
            Path(*extension.name.split(".")[:-1]).mkdir(parents=True, exist_ok=True)
        super().copy_extensions_to_source()


GENERATED.mkdir(parents=True, exist_ok=True)
setup(ext_modules=create_extensions(), cmdclass={"build_ext": BuildKernels})
