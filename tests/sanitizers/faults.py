"""Misuses the extension in a way that the sanitizer named in the argument must stop."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.sanitizers.plugin import native

malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_size_t
work = (ctypes.c_int32 * 64)(1)  # Transfers that are not empty


def add_clock(address, times=1):
    runner = native.Runner("portable", 1)
    runner.begin_capture()
    for _ in range(times):
        runner.add_clock(address, ctypes.addressof(work), 1)
    runner.replay(runner.end_capture())


def write_past_the_end():
    add_clock(malloc(8) + 8)


def write_misaligned():
    add_clock(malloc(16) + 1)


def race():
    with ThreadPoolExecutor(2) as pool:
        for _ in range(20):
            list(pool.map(add_clock, [malloc(8)] * 2, [20_000] * 2))


{"address": write_past_the_end, "undefined": write_misaligned, "thread": race}[sys.argv[1]]()
