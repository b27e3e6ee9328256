"""What this process may use of the machine."""

import math
import os
import platform
import re
import sys
from collections import defaultdict
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from outrider import _core
from outrider.errors import InputError

MORE_THREADS = "Raise the limit on processes (`ulimit -u`, or a container's pids limit) or on memory (`ulimit -v`)."

_CGROUPS = Path("/sys/fs/cgroup")
_CPUS, _NODES = Path("/sys/devices/system/cpu"), Path("/sys/devices/system/node")
_SLOW_CORE = 0.6  # of the fastest one's capacity; Arm's little cores have up to half, and its middle ones 0.7 or more
_ENOUGH_FAST_CORES = 4  # Fewer cannot keep memory busy, so the slow ones are then worth their delay.
_UNITS = "KMGT"


class NumaNode(NamedTuple):
    """The threads from `first` to before `end` stay on these processors."""

    first: int
    end: int
    processors: list[int]


def physical_cores(sharers: int = 1) -> int:
    """The cores that are worth a thread, for each of `sharers` processes.

    That is at most a socket's: threads meet after every op, which takes far longer between sockets.
    """
    if not hasattr(os, "sched_getaffinity"):
        fast = _core.performance_cores()
        count = fast if fast >= _ENOUGH_FAST_CORES else psutil.cpu_count(logical=False) or 1
        if sys.platform == "win32":
            count = min(count, len(psutil.Process().cpu_affinity()))
        return max(count // sharers, 1)
    allowed = os.sched_getaffinity(0)
    cores = _fast_cores(allowed)
    socket = max((len(cores & set().union(*nodes)) for nodes in _sockets(allowed)), default=len(cores))
    return max(min(socket, min([len(cores), *_quotas()]) // sharers), 1)


def spread_over_nodes(threads: int) -> list[NumaNode]:
    """Fills the fewest sockets, and uses all of their nodes' memory channels. Empty on a machine with one node."""
    if not hasattr(os, "sched_getaffinity") or not (sockets := _sockets(allowed := os.sched_getaffinity(0))):
        return []
    cores, here = _fast_cores(allowed), psutil.Process().cpu_num()
    # Start where the system has put this process: that is likely to be idle, and other processes choose differently.
    sockets.sort(key=lambda nodes: (-min(len(cores & (own := set().union(*nodes))), threads), here not in own))
    nodes: list[set[int]] = []
    for socket in sockets:
        if len(cores & set().union(*nodes)) < threads:
            start = next((index for index, node in enumerate(socket) if here in node), 0)
            nodes += socket[start:] + socket[:start]
    sizes = list(accumulate((len(cores & node) for node in nodes), initial=0))
    if not sizes[-1]:
        return []
    bounds = pairwise(math.ceil(threads * size / sizes[-1]) for size in sizes)
    return [NumaNode(first, end, sorted(node)) for node, (first, end) in zip(nodes, bounds, strict=True) if first < end]


def available_memory() -> int:
    """Bytes that can be had without swapping or being throttled, within any container's or service's limit."""
    available = psutil.virtual_memory().available
    limits = [group / name for group in _own_cgroups() for name in ("memory.max", "memory.high")]
    for path in limits + [group / "memory.limit_in_bytes" for group in _own_cgroups("memory")]:
        if (limit := _read(path)).isdigit():
            # Cached files count towards the limit too, but they give way.
            used = re.search(r"^(?:anon|total_rss) (\d+)$", _read(path.with_name("memory.stat")), re.MULTILINE)
            available = min(available, int(limit) - (int(used[1]) if used else 0))
    return max(available, 0)


def memory_for_models() -> int:
    """macOS keeps much of its file cache among the active pages, and judges its own memory with all those as spare."""
    return available_memory() + (psutil.virtual_memory().active if sys.platform == "darwin" else 0)


def largest_cache() -> int:
    """Bytes, or 0 if unknown."""
    return max((parse_size(_read(path)) for path in _CPUS.glob("cpu0/cache/index*/size")), default=0)


def processor_name() -> str:
    if sys.platform == "darwin":  # where `platform` only says "arm"
        import subprocess

        return subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string")
    found = re.search(r"^model name\s*: (.+)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else platform.processor() or platform.machine()


def format_size(size: float) -> str:
    power = sum(size >= 999.95 * 1000**below for below in range(len(_UNITS)))  # what rounds to 1000 moves up
    return f"{size:.0f} B" if power == 0 else f"{size / 1000**power:.1f} {_UNITS[power - 1]}B"


def parse_size(text: str) -> int:
    """Bytes, from text such as 500MB, 2GiB or 4G. A lone letter is a power of 1024."""
    found = re.fullmatch(r"\s*(\d{1,20}(?:\.\d*)?)\s*(?:([KMGT])(I?B|I)?|B)?\s*", text.upper())
    if not found:
        raise InputError(f"{text[:40]!r} is not a size. Write one such as 512MB or 2GiB.")
    number, letter, suffix = found.groups()
    return int(float(number) * (1000 if suffix == "B" else 1024) ** (_UNITS.index(letter) + 1 if letter else 0))


def _fast_cores(allowed: set[int]) -> set[int]:
    """One processor of each performance core. Hyper-threads share a core's arithmetic, and slow cores hold up an op."""
    cores = set({_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu: cpu for cpu in allowed}.values())
    capacities = {cpu: int(_read(_CPUS / f"cpu{cpu}/cpu_capacity") or 0) for cpu in cores}  # Arm's measure of speed
    least = _SLOW_CORE * max(capacities.values())
    fast = {cpu for cpu in cores if capacities[cpu] >= least} - _listed(Path("/sys/devices/cpu_atom/cpus"))
    return fast if len(fast) >= _ENOUGH_FAST_CORES else cores


def _sockets(allowed: set[int]) -> list[list[set[int]]]:
    """For each socket, the allowed processors of each of its NUMA nodes. Empty unless the machine has several nodes.

    Packages alone prove nothing, as virtual machines and phones report one for each core or cluster.
    """
    nodes = [_listed(_NODES / f"node{node}/cpulist") for node in sorted(_listed(_NODES / "has_cpu"))]
    sockets = defaultdict(list)
    for node in nodes if len(nodes) > 1 else ():
        if node & allowed:
            sockets[_read(_CPUS / f"cpu{min(node)}/topology/physical_package_id")].append(node & allowed)
    return list(sockets.values())


def _quotas() -> list[int]:
    """Containers' and services' limits, in cores."""
    shares = [_read(group / "cpu.max").partition(" ")[::2] for group in _own_cgroups()]
    shares += [(_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")) for group in _own_cgroups("cpu")]
    return [math.ceil(int(quota) / int(period)) for quota, period in shares if quota.isdigit() and period.isdigit()]


def _listed(path: Path) -> set[int]:
    """The numbers in a file such as `0-3,8`."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _read(path))
    return {number for first, last in ranges for number in range(int(first), int(last or first) + 1)}


def _own_cgroups(controller: str = "") -> list[Path]:
    """This process's group and those around it: in version 2, or for one controller of version 1."""
    entries = re.findall(r"^\d+:([^:]*):/(.*)$", _read(Path("/proc/self/cgroup")), re.MULTILINE)
    own = Path(next((group for controllers, group in entries if controller in controllers.split(",")), ""))
    return [_CGROUPS / controller / group for group in (own, *own.parents)]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
