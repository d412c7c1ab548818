"""Time and memory of every public call and command, at three input sizes.

    python -m tests.benchmarks.sweep [WORD ...]

Runs the jobs whose titles contain every WORD. Prints a Markdown table of the time, and of the peak
memory above that at the start of the call. Baselines are timed at the middle size. The inputs are
phantoms that were not used for tuning. Memory is read from /proc, so this requires Linux.
"""

import ctypes
import gc
import re
import subprocess
import sys
import tempfile
import warnings
from contextlib import chdir
from pathlib import Path

from tests.benchmarks.common import print_title, time_call
from tests.benchmarks.sweep_jobs import JOBS

# A child's ru_maxrss includes its parent's memory, so commands are started from a small process.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def read_memory_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure_call(call):
    """Return the seconds and peak bytes of `call`: a function, or a list of CLI arguments."""
    if isinstance(call, list):
        command = [
            sys.executable,
            "-c",
            LAUNCHER_SCRIPT,
            Path(sys.executable).with_name("voxgrove"),
            *call,
        ]
        peak, seconds = time_call(subprocess.check_output, command)
        return seconds, int(peak) * 1024
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_memory, times = read_memory_bytes("VmRSS"), [time_call(call)[1]]
    peak = read_memory_bytes("VmHWM") - initial_memory
    while sum(times) < 1.5 and len(times) < 5:
        times.append(time_call(call)[1])
    return sorted(times)[len(times) // 2], peak


def format_duration(seconds):
    if seconds < 0.0995:
        return f"{seconds * 1000:.2g} ms"
    return f"{seconds:.2f} s" if seconds < 9.95 else f"{seconds:.1f} s"


def run_job(title, sizes, setup):
    results = []
    for size in sizes:
        call, *baseline = setup(size)
        if size == sizes[0]:  # loads kernels and libraries
            for function in call, *baseline[1:]:
                if callable(function):
                    function()
        results.append(measure_call(call))
        if size == sizes[1]:
            speedup = (
                f"{baseline[0]}: {measure_call(baseline[1])[0] / results[1][0]:.1f}"
                if baseline
                else ""
            )
    times, peaks = zip(*results, strict=True)
    cells = (
        title,
        " / ".join(f"{size:,}" for size in sizes),
        " / ".join(map(format_duration, times)),
        f"{times[2] / times[1]:.1f}",
        " / ".join(f"{peak / 1e6:,.0f}" for peak in peaks),
        speedup,
    )
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print_title("Scaling with input size")
    print("| Call: varied dimension | Sizes | Time | Growth | Peak MB | Baseline: speedup |")
    print("| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        for job in JOBS:
            if all(word in job[0] for word in sys.argv[1:]):
                run_job(*job)
