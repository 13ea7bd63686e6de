"""The cores and memory that this process may use, within any container's quotas."""

import hashlib
import json
import math
import os
import platform
import re
import resource
from pathlib import Path

from typing_extensions import TypedDict

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


class Gpu(TypedDict):
    name: str
    memory_bytes: int


class Machine(TypedDict):
    id: str
    cpu: str
    cores: int
    memory_gib: int
    system: str
    gpus: list[Gpu]
    versions: dict[str, object]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _groups(controller: str) -> list[Path]:
    """This process's control groups and their ancestors, in version 2 and version 1."""
    folders = [CGROUPS, CGROUPS / controller]
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, inner = CGROUPS / (controller if controllers else ""), Path(path.lstrip("/"))
            folders += [root / part for part in (inner, *inner.parents)]
    return folders


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    limits = [len(allowed_cores())]
    for group in _groups("cpu"):
        older = [_read(group / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
        quota, period = _read(group / "cpu.max").split() or older
        if quota.isdigit():
            limits.append(math.floor(int(quota) / int(period)))
    return max(1, min(limits))


def _total_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _available_memory() -> int:
    """Where the system does not say, half of all its memory."""
    found = re.search(r"MemAvailable: *(\d+) kB", _read(Path("/proc/meminfo")))
    return 1024 * int(found[1]) if found else _total_memory() // 2


def free_memory() -> int:
    free = [_available_memory()]
    for group in _groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = re.search(r"^(?:anon|total_rss) (\d+)", _read(group / "memory.stat"), re.MULTILINE)
        if limit.isdigit() and used:
            free.append(int(limit) - int(used[1]))
    return min(free)


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", _read(Path("/proc/self/status")))
    return 1024 * int(found[1]) if found else 0


_mapped = {"before": 0, "unmapped": 0}  # bytes of files, as of the latest fork


def count_as_if_unforked() -> None:
    """A fork starts without its parent's pages of libraries. Count them in its resident memory.

    Those that it reads again then count twice, which errs on the safe side.
    """
    os.register_at_fork(
        before=lambda: _mapped.update(before=_status("RssFile") + _mapped["unmapped"]),
        after_in_child=lambda: _mapped.update(unmapped=_mapped["before"] - _status("RssFile")),
    )


def most_resident_memory() -> int:
    """Of this process. The usual call would count its parent's from before it was started."""
    in_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # on macOS, which has no /proc
    return (_status("VmHWM") or in_bytes) + _mapped["unmapped"]


def resident_memory() -> int:
    held = _status("VmRSS")
    return held + _mapped["unmapped"] if held else most_resident_memory()


def page_faults() -> int:
    """Of this process so far, without those that read a disk."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def oom_kills() -> str:
    """Changes whenever the kernel kills a process for want of memory."""
    return "".join(re.findall(r"oom_kill \d+", _read(Path("/proc/vmstat"))))


def core_times(pid: int) -> tuple[int, int]:
    """Nanoseconds that a process's threads have run, and have queued for a core."""
    tasks = [_read(path).split() for path in Path(f"/proc/{pid}/task").glob("*/schedstat")]
    return sum(int(t[0]) for t in tasks if t), sum(int(t[1]) for t in tasks if t)


def was_crowded(pid: int, since: tuple[int, int]) -> bool:
    """Whether it has often waited for a core since those `core_times`."""
    ran, queued = (now - then for now, then in zip(core_times(pid), since, strict=True))
    return queued > max(0.2 * ran, 2e7)


def queued_seconds() -> float:
    """How long this thread has waited for a core so far."""
    times = _read(Path("/proc/thread-self/schedstat")).split()
    return int(times[1]) / 1e9 if times else 0.0


def describe(gpus: list[Gpu], versions: dict[str, object]) -> Machine:
    """What a timing depends on, naming no host."""
    model = re.search(r"model name\s*: (.+)", _read(Path("/proc/cpuinfo")))
    machine = Machine(
        id="",
        cpu=model[1] if model else platform.processor() or platform.machine(),
        cores=usable_cores(),
        memory_gib=round(_total_memory() / 2**30),
        system=f"{platform.system()} {platform.machine()}",
        gpus=gpus,
        versions={"python": platform.python_version(), **versions},
    )
    title = gpus[0]["name"] if gpus else machine["cpu"]
    words = re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)|cpu|processor|@.*", "", title.lower()))
    facts = json.dumps({k: v for k, v in machine.items() if k != "id"}, sort_keys=True)
    digest = hashlib.sha256(facts.encode()).hexdigest()[:6]
    machine["id"] = f"{'-'.join(words[:4])}-{machine['cores']}c-{digest}"
    return machine
