"""The conditions that a benchmark process needs: huge pages and a bound on its memory."""

import os
import sys
from pathlib import Path

import psutil

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"

_PAGE_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def restart_with_huge_pages() -> None:
    """Run this command line again with torch's huge pages on, unless the user has chosen.

    Without them the unfused contenders spend most of their time in page faults. torch reads the
    variable once, and importing this package has loaded torch already.
    """
    if sys.platform == "linux" and HUGE_PAGES not in os.environ:
        os.execve(sys.executable, sys.orig_argv, {**os.environ, HUGE_PAGES: "1"})


def has_huge_pages() -> bool:
    """Whether torch asks for huge pages and the system grants them."""
    policy = _PAGE_POLICY.read_text() if _PAGE_POLICY.exists() else ""
    return "[always]" in policy or ("[madvise]" in policy and os.environ.get(HUGE_PAGES) == "1")


def limit_memory(num_bytes: int | None = None) -> None:
    """Make an allocation raise, before Linux would kill the process for it.

    Args:
        num_bytes: How much more the process may take; by default nine tenths of what is free.
    """
    if sys.platform != "linux":
        return
    import resource

    used = psutil.Process().memory_info()
    if num_bytes is None:
        free = [psutil.virtual_memory().available]
        for path in map(Path, _CGROUP_LIMITS):
            if path.exists() and (text := path.read_text().strip()).isdigit():
                free.append(int(text) - used.rss)
        num_bytes = int(0.9 * min(free))
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or used.data + num_bytes < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (used.data + num_bytes, hard))


def peak_resident_bytes() -> int:
    """The most physical memory that this process has held since it began."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
