"""The power that an NVIDIA GPU draws under a steady load."""

import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from nasc_kernels.runtime.timing import timed


def meter(device: torch.device) -> Callable[[], float] | None:
    """A function that reads the device's watts, if `nvidia-smi` can."""
    if device.type != "cuda" or torch.version.hip:
        return None
    uuid = torch.cuda.get_device_properties(device).uuid
    query = ["--query-gpu=power.draw", "--format=csv,noheader,nounits"]

    def read() -> float:
        return float(subprocess.check_output(["nvidia-smi", f"--id=GPU-{uuid}", *query]))

    try:
        read()
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None
    return read


def mean_watts(
    step: Callable[[], object], read: Callable[[], float], device: torch.device, settle: float = 1.2
) -> float:
    """Repeat `step`, and average five readings taken after `settle` seconds.

    The sensor averages over up to a second, so earlier readings would include the last load.
    """

    def watch() -> float:
        time.sleep(settle)
        readings = []
        for _ in range(5):
            readings.append(read())
            time.sleep(settle / 10)
        return statistics.mean(readings)

    with ThreadPoolExecutor(1) as pool:
        watts = pool.submit(watch)
        while not watts.done():
            timed(step, device)
        return watts.result()
