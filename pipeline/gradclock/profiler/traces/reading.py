"""Reading a trace's file into columns, one event at a time."""

import codecs
import gzip
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ijson
import numpy as np

from gradclock.errors import BadInput
from gradclock.torch_ext.heartbeat import beat

MOST_BYTES = 2 * 10**9  # once it is unpacked
_HEAD_BYTES = 4 << 20  # in which the devices are described
_BEAT = 200_000  # events


class Kind(IntEnum):
    OPERATOR = 0
    LABEL = 1  # from `record_function`
    CALL = 2  # to the device's runtime, such as a launch or a wait
    WORK = 3  # on the device: a kernel, a copy or a fill
    FRAME = 4  # a Python function
    MEMORY = 5


_KINDS = {
    "cpu_op": Kind.OPERATOR,
    "operator": Kind.OPERATOR,
    "cpu functions": Kind.OPERATOR,  # the process, in autograd's profiler without kineto
    "user_annotation": Kind.LABEL,
    "python_function": Kind.FRAME,
    **dict.fromkeys(("runtime", "cuda_runtime", "cuda_driver", "xpu_runtime"), Kind.CALL),
    **dict.fromkeys(("kernel", "memcpy", "memset", "gpu_memcpy", "gpu_memset"), Kind.WORK),
}


@dataclass
class Events:
    """A column for each field. A text is its index in `texts`, where 0 is the empty one."""

    texts: list[str]
    kind: np.ndarray
    name: np.ndarray
    stack: np.ndarray  # an operator's, as a text, in older traces
    process: np.ndarray  # for work, its device
    thread: np.ndarray
    link: np.ndarray  # a call and its work share it, as do an operator and its backward; or -1
    nbytes: np.ndarray
    start: np.ndarray  # seconds after `origin_us`
    end: np.ndarray
    origin_us: float

    def named(self, pattern: Any) -> np.ndarray:
        """Whether this regular expression is found in each event's name."""
        return np.array([bool(pattern.search(text)) for text in self.texts])[self.name]


class _Numbers(dict[Any, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Any) -> int:
        self[key] = len(self)
        return self[key]


def _columns(events: Iterable[dict[str, Any]]) -> Events:
    texts, owners = _Numbers({"": 0}), _Numbers()
    small, large, times = array("i"), array("q"), array("d")
    for count, event in enumerate(events):
        if not count % _BEAT:
            beat()
        name = event.get("name")
        if event.get("ph") == "X":
            kind = _KINDS.get(str(event.get("cat", event.get("pid"))).lower())
        else:
            kind = Kind.MEMORY if name == "[memory]" else None
        if kind is None:
            continue
        args, process = event.get("args") or {}, str(event["pid"])
        stack = args.get("Call stack", "") if kind == Kind.OPERATOR else ""
        thread = owners[process, str(event["tid"])]
        small.extend((kind, texts[str(name)], texts[str(stack)], owners[process], thread))
        link = args.get("correlation", args.get("Sequence number", -1))
        large.extend((int(link), int(args.get("bytes", args.get("Bytes", 0)))))
        times.extend((float(event["ts"]), float(event.get("dur", 0))))
    kinds, names, stacks, processes, threads = np.asarray(small).reshape(-1, 5).T
    links, nbytes = np.asarray(large).reshape(-1, 2).T
    start, duration = np.asarray(times).reshape(-1, 2).T
    origin_us = float(start.min()) if len(start) else 0.0
    start = (start - origin_us) / 1e6
    end = start + duration.clip(0) / 1e6
    columns = kinds, names, stacks, processes, threads, links, nbytes, start, end
    return Events(list(texts), *columns, origin_us)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def _items(file: Any, prefix: str) -> Iterator[Any]:
    """torch may write a name in bytes that are not UTF-8."""
    recoded = codecs.EncodedFile(file, "utf-8", "utf-8-sig", errors="replace")
    return ijson.items(SimpleNamespace(read=recoded.read), prefix)


def _require_small(path: Path) -> None:
    with _opened(path) as file:
        file.seek(MOST_BYTES)
        if file.read(1):
            raise BadInput(
                f"{path} holds over {MOST_BYTES / 1e9:g} GB, which is the limit for a trace. "
                "Record fewer steps: five are enough."
            )


def read(path: Path) -> Events:
    """Raises `BadInput` unless the file is a whole trace, plain or gzipped."""
    not_a_trace = BadInput(
        f"{path} is no trace from torch.profiler: it holds no timed operators. "
        "Name the file that export_chrome_trace() wrote."
    )
    try:
        _require_small(path)
        with _opened(path) as file:
            is_bare = file.peek(64).lstrip().startswith(b"[")  # a list of events, with no header
            events = _columns(_items(file, "item" if is_bare else "traceEvents.item"))
    except (ijson.JSONError, EOFError, zlib.error, gzip.BadGzipFile):
        raise BadInput(
            f"{path} is cut short, damaged or not JSON. If the job was still writing it, copy it "
            "again. Otherwise record it again."
        ) from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except BadInput:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise not_a_trace from None
    if not np.isin(events.kind, (Kind.OPERATOR, Kind.CALL)).any():
        raise not_a_trace
    return events


def _in_the_head(path: Path, prefix: str) -> Any:
    """None unless the trace says it near its start."""
    with _opened(path) as file, suppress(ijson.JSONError, EOFError, zlib.error, gzip.BadGzipFile):
        return next(_items(BytesIO(file.read(_HEAD_BYTES)), prefix), None)
    return None


def device_name(path: Path) -> str:
    """That of the machine's first GPU."""
    return str(_in_the_head(path, "deviceProperties.item.name") or "")


def place_in_the_world(path: Path) -> tuple[int, int] | None:
    """The rank that recorded it, and how many there were, or 0 if it does not say."""
    match _in_the_head(path, "distributedInfo"):
        case {"rank": int(rank), "world_size": int(size)}:
            return rank, size
        case {"rank": int(rank)}:
            return rank, 0
    return None


def base_time_ns(path: Path) -> int:
    """What its times count from, on the scale of `time.time_ns`."""
    with _opened(path) as file:
        return int(next(_items(file, "baseTimeNanoseconds"), 0))
