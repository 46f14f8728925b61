"""Builds csrc/ with ninja. Without a working compiler the package installs on its slow path."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zlib
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCE = Path("csrc")
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall"]
BY_HAND = ["-fno-tree-vectorize"]  # It would only vectorise the kernels' address arithmetic.


def instruction_sets() -> dict[str, list[str]]:
    """Each namespace that csrc/vector is compiled into, with its flags."""
    machine = os.environ.get("NASC_MACHINE", platform.machine())  # Set it to cross-compile.
    sets: dict[str, list[str]] = {"baseline": []}
    if machine.lower() in ("x86_64", "amd64"):
        sets["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
        sets["avx512"] = [*sets["avx2"], "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
    # Tests set these two, to compile less.
    for name, flags in sets.items():
        flags += shlex.split(os.environ.get(f"NASC_FLAGS_{name.upper()}", ""))
    highest = os.environ.get("NASC_BUILD_UP_TO")
    return dict(list(sets.items())[: list(sets).index(highest) + 1]) if highest in sets else sets


def can_link(compiler: list[str], flags: list[str], folder: Path) -> bool:
    command = [*compiler, *flags, "-x", "c++", "-", "-o", str(folder / "probe")]
    try:
        return not subprocess.run(command, input=b"int main() {}", capture_output=True).returncode
    except OSError:
        return False


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        if not can_link(compiler, [], folder):
            raise CompileError(f"{compiler[0]} is not a working C++ compiler")
        flags = [*FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        flags += ["-fopenmp"] if can_link(compiler, ["-fopenmp"], folder) else []
        sets = instruction_sets()
        shared = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_paths()['include']}"]
        shared += [f"-DNASC_WITH_{name.upper()}" for name in sets]
        # backends/cpu/extension.py takes the same sum, to notice a build from other sources.
        interface = b"".join(path.read_bytes() for path in sorted(SOURCE.glob("*.h")))
        shared += [f"-DNASC_INTERFACE={zlib.crc32(interface)}u"]
        units = {
            f"{path.stem}.{name}.o": (path, [f"-DNASC_ISA={name}", *BY_HAND, *extra])
            for name, extra in sets.items()
            for path in sorted(SOURCE.glob("vector/*.cpp"))
        } | {f"{path.stem}.o": (path, shared) for path in sorted(SOURCE.glob("*.cpp"))}
        link = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []

        with (folder / "build.ninja").open("w") as file:
            rules = ninja.Writer(file)
            base = ninja.escape(shlex.join([*compiler, *flags]))
            compile_one = f"{base} $extra -MMD -MF $out.d -c $in -o $out"
            rules.rule("compile", compile_one, "compiling $out", depfile="$out.d", deps="gcc")
            rules.rule("link", f"{base} -shared {shlex.join(link)} $in -o $out", "linking")
            for name, (path, extra) in units.items():
                variables = {"extra": ninja.escape(shlex.join(extra))}
                rules.build(name, "compile", str(path.resolve()), variables=variables)
            rules.build("extension", "link", list(units))
        # With a compiler at hand, a failed build is an error, not a reason to be slow in silence.
        subprocess.run(
            [shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")], cwd=folder, check=True
        )
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "extension", target)


sources = sorted(str(path) for path in SOURCE.rglob("*.cpp"))
headers = sorted(str(path) for path in SOURCE.rglob("*.h"))
setup(
    ext_modules=[Extension("nasc_kernels._C", sources, depends=headers, optional=True)],
    cmdclass={"build_ext": BuildWithNinja},
)
