"""The card's time, queue and memory, and what a profiler would record of them."""

import json
import math
import os
import random
import socket
import threading
import time
from collections import deque
from contextlib import contextmanager

import torch

FLOPS_PER_S, BYTES_PER_S = 1e9, 1e10
PINNED_BYTES_PER_S, PAGEABLE_BYTES_PER_S = 1e9, 4e8
LAUNCH_S, LEAST_KERNEL_S, QUEUE_LENGTH = 20e-6, 2e-6, 1024
READING_S, RECORDING_S = 1e-6, 10e-6  # to read the clock, and to profile an operator
BLOCK = 64 << 20  # memory is reserved in these, and a process's context takes one
_CPU_TIME = time.perf_counter


class Clock:
    """Only modelled costs and sleeps move it. With SIM_CLOCK=real, the CPU's own work does too."""

    def __init__(self):
        self.is_real = os.environ.get("SIM_CLOCK") == "real"
        self.epoch_ns, self.origin, self.spent = time.time_ns(), _CPU_TIME(), 0.0
        self.noise = random.Random()

    @property
    def now(self):
        return self.spent + (_CPU_TIME() - self.origin if self.is_real else 0)

    def spend(self, seconds):
        self.spent += max(0, seconds)

    def jittered(self, seconds):
        return seconds * self.noise.uniform(0.998, 1.002)

    def read(self):
        self.spend(READING_S)
        return self.now - READING_S / 2

    def install(self):
        time.perf_counter = lambda: self.origin + self.read()
        time.time_ns = lambda: self.epoch_ns + round(self.read() * 1e9)
        time.sleep = lambda seconds: self.spend(self.jittered(seconds))


class Memory:
    """As with a caching allocator, a process keeps its peak until `release`.

    Processes with the same SIM_CARD share SIM_BLOCKS blocks. A block is a name in the kernel's
    table of local sockets, which is free again once its process has gone. Nothing connects to it.
    """

    # Without a __dict__, a skip does not take these for the script's own counters.
    __slots__ = (
        "allocated",
        "allocations",
        "blocks",
        "card",
        "held",
        "most_bytes",
        "most_held",
        "peak",
    )

    def __init__(self):
        self.card = os.environ.get("SIM_CARD") or os.getpid()
        self.blocks = int(os.environ.get("SIM_BLOCKS", 64))
        self.held, self.most_held, self.most_bytes = [], 0, math.inf
        self.allocated = self.peak = self.allocations = 0

    def _free_blocks(self):
        for number in range(self.blocks):
            block = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            try:
                block.bind(f"\0simulated-gpu-{self.card}-{number}")
            except OSError:
                block.close()
            else:
                yield block

    def _needed(self, nbytes):
        return 1 + math.ceil(nbytes / BLOCK)

    def allocate(self, nbytes):
        free = self._free_blocks()
        if self.allocated + nbytes > self.most_bytes:
            raise torch.OutOfMemoryError(f"SIM out of memory. Tried to allocate {nbytes} bytes")
        while len(self.held) < self._needed(self.allocated + nbytes):
            if not (block := next(free, None)):
                self.release()
                raise torch.OutOfMemoryError(f"SIM out of memory. Tried to allocate {nbytes} bytes")
            self.held.append(block)
        self.allocated, self.allocations = self.allocated + nbytes, self.allocations + 1
        self.peak, self.most_held = (
            max(self.peak, self.allocated),
            max(self.most_held, len(self.held)),
        )

    def free(self, nbytes):
        self.allocated -= nbytes

    def release(self):
        while len(self.held) > self._needed(self.allocated):
            self.held.pop().close()

    def free_bytes(self):
        with open("/proc/net/unix") as table:
            return (self.blocks - table.read().count(f"@simulated-gpu-{self.card}-")) * BLOCK


class Card:
    def __init__(self):
        self.clock, self.memory = Clock(), Memory()
        self.ends = deque([0.0], QUEUE_LENGTH)  # of the latest work in the queue
        self.busy_s, self.launch_s = 0.0, LAUNCH_S
        self.is_capturing = False
        self.events = None  # while a profiler records

    def record(self, category, name, start, end, **args):
        if self.events is not None:
            on_card = category in ("kernel", "gpu_memcpy")
            place = (
                {"pid": 0, "tid": 7} if on_card else {"pid": 1, "tid": threading.get_native_id()}
            )
            times = {"ts": start * 1e6, "dur": (end - start) * 1e6}
            self.events.append(
                {"ph": "X", "cat": category, "name": name, "args": args} | place | times
            )

    def record_memory(self, nbytes):
        if self.events is not None:
            place = {"pid": 1, "tid": threading.get_native_id(), "ts": self.clock.now * 1e6}
            args = {"Bytes": nbytes, "Device Type": 1}
            self.events.append({"ph": "i", "name": "[memory]", "args": args} | place)

    def queue(
        self, name, seconds, call="cudaLaunchKernel", category="kernel", blocks=False, **args
    ):
        """Launch some work. The host goes on, unless the call blocks or the queue is full."""
        clock, called, link = self.clock, self.clock.now, len(self.events or ()) + 1
        clock.spend(self.ends[0] - clock.now if len(self.ends) == QUEUE_LENGTH else 0)
        clock.spend(clock.jittered(self.launch_s) + (0 if self.events is None else RECORDING_S))
        start, seconds = max(clock.now, self.ends[-1]), clock.jittered(LEAST_KERNEL_S + seconds)
        self.ends.append(start + seconds)
        self.busy_s += seconds
        if blocks:
            self._drain()
        self.record("cuda_runtime", call, called, clock.now, correlation=link)
        self.record(category, name, start, start + seconds, correlation=link, **args)

    def copy(self, direction, nbytes, is_pinned, non_blocking):
        """`HtoD` or `DtoH`. As on CUDA, one of pageable memory blocks whatever was asked."""
        ends = ["Pinned" if is_pinned else "Pageable", "Device"]
        name = f"Memcpy {direction} ({' -> '.join(ends if direction == 'HtoD' else ends[::-1])})"
        seconds = nbytes / (PINNED_BYTES_PER_S if is_pinned else PAGEABLE_BYTES_PER_S)
        self.queue(name, seconds, "cudaMemcpyAsync", "gpu_memcpy", not is_pinned, bytes=nbytes)
        if not non_blocking:
            self.wait("cudaStreamSynchronize")

    def _drain(self):
        if self.is_capturing:
            raise RuntimeError("SIM error: operation not permitted when stream is capturing")
        self.clock.spend(self.ends[-1] - self.clock.now)

    def wait(self, call="cudaDeviceSynchronize"):
        called = self.clock.now
        self.clock.spend(READING_S)
        self._drain()
        self.record("cuda_runtime", call, called, self.clock.now)

    @contextmanager
    def as_one_launch(self):
        self.clock.spend(LAUNCH_S)
        self.launch_s = 0
        try:
            yield
        finally:
            self.launch_s = LAUNCH_S

    @contextmanager
    def profiling(self, path):
        self.events = []
        try:
            yield
        finally:
            trace = {"baseTimeNanoseconds": self.clock.epoch_ns, "traceEvents": self.events}
            self.events = None
            with open(path, "w") as file:
                json.dump({"deviceProperties": [{"id": 0, "name": "Simulated"}], **trace}, file)


card = Card()
