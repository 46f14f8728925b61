"""Whether this machine can run Triton's kernels on a GPU, found out before a layer needs them."""

import os
import shutil
import subprocess
import sysconfig

import torch
import triton
import triton.language as tl

_OLDEST_CARD = (7, 0)


@triton.jit
def _trial_kernel(unused: tl.tensor) -> None:
    pass


def launch_trial() -> None:
    """It takes no tensor, so neither a full device nor a tracer's mode can make it fail."""
    _trial_kernel[(1,)](0, enable_fp_fusion=True)


def fault_of(device: torch.device) -> str | None:
    """What keeps the kernels from running on this GPU, if anything does."""
    if triton.knobs.runtime.interpret:
        return None
    try:
        if fault := _card_fault(device) or _compiler_fault():
            return fault
        with torch.cuda.device(device):
            launch_trial()
    except Exception as error:  # The driver, the assembler and the cache each fail in their way.
        return f"Triton cannot launch a kernel on {device} ({type(error).__name__}: {error})"
    return None


def _card_fault(device: torch.device) -> str | None:
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip or (major, minor) >= _OLDEST_CARD:
        return None
    card = torch.cuda.get_device_name(device)
    return f"the {card} is sm_{major}{minor}, and Triton's kernels need sm_70 or later"


def _compiler_fault() -> str | None:
    """Triton builds launchers in C as it meets new kernels. Its cache may hold the trial's."""
    if triton.knobs.build.impl is not None:
        return None
    named = os.environ.get("CC")
    compiler = shutil.which(named) if named else shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        lacking = f"CC names {named!r}, which is not there" if named else "there is none"
        return f"Triton needs a C compiler, and {lacking}. Install gcc or clang, or set CC to one."
    # Debian's own scheme names a folder under /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    command = [compiler, "-E", "-xc", f"-I{sysconfig.get_path('include', scheme)}", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        return (
            f"Triton needs Python's C headers, and {compiler} cannot include Python.h. "
            "Install them, such as with Debian's python3-dev."
        )
    return None
