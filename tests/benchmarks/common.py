"""Data location, timing and command-line helpers that all benchmarks share."""

import os
import pickle
import platform
import subprocess
import sys
import time
from pathlib import Path

N_JOBS = 2

_PEAK_MEMORY_SCRIPT = """
import pickle, re, sys, time
model, method, arguments = pickle.load(sys.stdin.buffer)
start = time.perf_counter()
getattr(model, method)(*arguments)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(f"{method} on {len(arguments[0])}: {peak / 1e9:.2f} GB, {time.perf_counter() - start:.0f} s")
"""


def get_data_path(name):
    if "VOXGROVE_DATA" not in os.environ:
        raise SystemExit(f"VOXGROVE_DATA is not set; expected a directory that contains {name}.")
    return Path(os.environ["VOXGROVE_DATA"], name)


def time_call(function, *arguments):
    """Return the result of the call and its wall time in seconds."""
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


def print_peak_memory(model, method, *arguments):
    """Call `method` of `model` in a new process, and print its peak resident memory and time."""
    payload = pickle.dumps((model, method, arguments))
    subprocess.run([sys.executable, "-c", _PEAK_MEMORY_SCRIPT], input=payload, check=True)


def print_title(title):
    print(f"\n{title} ({N_JOBS} threads, {platform.machine()}, Python {platform.python_version()})")


def select_benchmarks(*functions):
    """Return each ``benchmark_<name>`` that is named on the command line; by default, all."""
    by_name = {function.__name__.removeprefix("benchmark_"): function for function in functions}
    if unknown := [name for name in sys.argv[1:] if name not in by_name]:
        raise SystemExit(f"Unknown benchmarks {unknown}; expected any of {list(by_name)}.")
    return [by_name[name] for name in sys.argv[1:] or by_name]
