import os
from types import SimpleNamespace

import psutil
import pytest

from outrider import InputError, machine
from outrider.machine import available_memory, format_size, parse_size, physical_cores, spread_over_nodes

GROUPS = "/sys/fs/cgroup"


@pytest.fixture
def files(monkeypatch):
    """The system files of a made-up machine with 8 cores of 2 threads each and 1000 bytes to spare."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {topology.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    files["/proc/self/cgroup"] = "5:cpuset:/\n4:memory:/slurm/job\n3:cpu,cpuacct:/slurm/job\n1:name=systemd:/c\n0::/a/b"
    monkeypatch.setattr(machine, "_read", lambda path: files.get(path.as_posix(), ""))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    return files


@pytest.mark.parametrize(("allowed", "cores"), [(range(16), 8), ({0, 8}, 1), ({0, 1, 9}, 2)])
def test_hyper_threads_of_one_core_count_once(files, monkeypatch, allowed, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    assert physical_cores() == cores


def pairs(first, cores):
    """Hyper-threads that are numbered side by side."""
    return [f"{cpu}-{cpu + 1}" for cpu in range(first, first + 2 * cores, 2)]


def apart(cores):
    return [f"{cpu},{cpu + cores}" for cpu in range(cores)]


def single(first, cores):
    return list(map(str, range(first, first + cores)))


def numbers(text):
    ends = [part.split("-") for part in text.split(",")]
    return [cpu for part in ends for cpu in range(int(part[0]), int(part[-1]) + 1)]


MACHINES = {
    "Core i9-13900K": {"cores": pairs(0, 8) + single(16, 16), "atoms": "16-31"},
    "Core i7-1255U": {"cores": pairs(0, 2) + single(4, 8), "atoms": "4-11"},
    "Core Ultra 9 285K": {"cores": single(0, 24), "atoms": "8-23"},
    "N100": {"cores": single(0, 4)},
    "RK3588": {"cores": single(0, 8), "capacities": [414] * 4 + [1024] * 4, "packages": ["0-3", "4-5", "6-7"]},
    "Snapdragon 8 Gen 2": {"cores": single(0, 8), "capacities": [280] * 3 + [855] * 4 + [1024]},
    "GB10": {"cores": single(0, 20), "capacities": ([718] * 5 + [1024] * 5) * 2},
    "a guest with a socket for each core": {"cores": single(0, 6), "packages": single(0, 6)},
    "two Xeons": {"cores": apart(32), "packages": (halves := ["0-15,32-47", "16-31,48-63"]), "nodes": halves},
    "two EPYCs of four nodes": {
        "cores": single(0, 64),
        "packages": ["0-31", "32-63"],
        "nodes": [f"{first}-{first + 7}" for first in range(0, 64, 8)],
    },
}


@pytest.fixture
def on(files, monkeypatch):
    """Replaces the made-up machine with one of those."""

    def become(name, allowed=None, here=0, quota=None):
        spec, cpus, nodes = MACHINES[name], "/sys/devices/system/cpu/cpu", "/sys/devices/system/node"
        for siblings in spec["cores"]:
            files.update({f"{cpus}{cpu}/topology/thread_siblings_list": siblings for cpu in numbers(siblings)})
        for package, members in enumerate(spec.get("packages", [])):
            files.update({f"{cpus}{cpu}/topology/physical_package_id": str(package) for cpu in numbers(members)})
        files.update({f"{cpus}{cpu}/cpu_capacity": str(size) for cpu, size in enumerate(spec.get("capacities", []))})
        files["/sys/devices/cpu_atom/cpus"] = spec.get("atoms", "")
        every = ",".join(spec["cores"])
        for node, members in enumerate(spec.get("nodes", [every])):
            files.update({f"{nodes}/node{node}/cpulist": members, f"{nodes}/has_cpu": f"0-{node}" if node else "0"})
        files[f"{GROUPS}/cpu.max"] = f"{quota * 100000 if quota else 'max'} 100000"
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(numbers(allowed or every)))
        monkeypatch.setattr(psutil.Process, "cpu_num", lambda self: here, raising=False)

    return become


@pytest.mark.parametrize(
    ("name", "limits", "cores"),
    [
        ("Core i9-13900K", {}, 8),
        ("Core i9-13900K", {"allowed": "16-27"}, 12),
        ("Core i9-13900K", {"allowed": "0-11,16-31"}, 6),
        ("Core i9-13900K", {"quota": 12}, 8),
        ("Core i7-1255U", {}, 10),
        ("Core Ultra 9 285K", {}, 8),
        ("N100", {}, 4),
        ("RK3588", {}, 4),
        ("Snapdragon 8 Gen 2", {}, 5),
        ("GB10", {}, 20),
        ("a guest with a socket for each core", {}, 6),
        ("two Xeons", {}, 16),
        ("two Xeons", {"quota": 6}, 6),
        ("two Xeons", {"allowed": "14-21,46-53"}, 6),
        ("two EPYCs of four nodes", {}, 32),
    ],
)
def test_the_default_is_the_performance_cores_of_one_socket(on, name, limits, cores):
    on(name, **limits)
    assert physical_cores() == cores


def test_ranks_divide_the_cores_of_all_sockets(on):
    on("two Xeons")
    assert [physical_cores(ranks) for ranks in (2, 4, 64)] == [16, 8, 1]


@pytest.mark.parametrize(
    ("name", "limits", "threads", "nodes"),
    [
        ("Core i9-13900K", {}, 8, []),
        ("a guest with a socket for each core", {}, 6, []),
        ("two Xeons", {}, 16, [(0, 16, "0-15,32-47")]),
        ("two Xeons", {"here": 50}, 4, [(0, 4, "16-31,48-63")]),
        ("two Xeons", {}, 17, [(0, 9, "0-15,32-47"), (9, 17, "16-31,48-63")]),
        ("two Xeons", {}, 64, [(0, 32, "0-15,32-47"), (32, 64, "16-31,48-63")]),
        ("two Xeons", {"allowed": "14-21", "here": 14}, 6, [(0, 6, "16-21")]),
        ("two Xeons", {"allowed": "14-21"}, 8, [(0, 6, "16-21"), (6, 8, "14-15")]),
        ("two EPYCs of four nodes", {}, 8, [(0, 2, "0-7"), (2, 4, "8-15"), (4, 6, "16-23"), (6, 8, "24-31")]),
        ("two EPYCs of four nodes", {"here": 40}, 2, [(0, 1, "40-47"), (1, 2, "56-63")]),
    ],
)
def test_threads_fill_the_fewest_sockets_and_spread_over_their_nodes(on, name, limits, threads, nodes):
    on(name, **limits)
    assert spread_over_nodes(threads) == [(first, end, numbers(cpus)) for first, end, cpus in nodes]


@pytest.mark.parametrize(("name", "allowed"), [("two EPYCs of four nodes", "0-63"), ("two Xeons", "14-21")])
def test_small_processes_stay_where_the_system_put_them_and_do_not_crowd_one_node(on, name, allowed):
    for here in numbers(allowed):
        on(name, allowed, here)
        [node] = spread_over_nodes(1)
        assert here in node.processors


@pytest.mark.parametrize(
    ("limits", "cores"),
    [
        ({"a/b/cpu.max": "max 100000"}, 8),
        ({"a/b/cpu.max": "250000 100000"}, 3),
        ({"a/b/cpu.max": "400000 100000", "a/cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/slurm/job/cpu.cfs_quota_us": "300000", "cpu/slurm/job/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_containers_cpu_quota_limits_the_cores(files, limits, cores):
    files |= {f"{GROUPS}/{name}": text for name, text in limits.items()}
    assert physical_cores() == cores


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"a/b/memory.max": "max"}, 1000),
        ({"a/b/memory.max": "5000"}, 1000),
        ({"a/b/memory.max": "800", "a/memory.max": "600"}, 600),
        ({"memory.max": "800", "memory.stat": "anon 300\nfile 450\nanon_thp 100"}, 500),
        ({"memory.max": "800", "memory.stat": "anon 900"}, 0),
        ({"memory/memory.limit_in_bytes": "700", "memory/memory.stat": "cache 300\nrss 50\ntotal_rss 200"}, 500),
        ({"a/b/memory.max": "max", "a/b/memory.high": "400", "a/b/memory.stat": "anon 100"}, 300),
        ({"memory/memory.limit_in_bytes": str(2**63 - 4096), "memory/slurm/job/memory.limit_in_bytes": "600"}, 600),
        ({"memory/slurm/job/memory.limit_in_bytes": "600", "memory/slurm/memory.limit_in_bytes": "450"}, 450),
    ],
)
def test_available_memory_is_what_programs_leave_of_a_containers_limit(files, limits, expected):
    files |= {f"{GROUPS}/{name}": text for name, text in limits.items()}
    assert available_memory() == expected


@pytest.mark.parametrize(
    ("text", "size"),
    [("512", 512), ("7 b", 7), ("500MB", 500 * 10**6), ("2GiB", 2 << 30), ("4g", 4 << 30), (" 1.5 Ki ", 1536)],
)
def test_sizes_are_read_in_the_usual_spellings(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "1e9", "2 PB", "1,5GB", "9" * 400])
def test_anything_else_is_not_a_size(text):
    with pytest.raises(InputError, match="not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (999, "999 B"), (1500, "1.5 KB"), (999_999, "1.0 MB"), (10**9, "1.0 GB"), (10**16, "10000.0 TB")],
)
def test_sizes_are_shown_in_the_largest_unit_that_fits(size, text):
    assert format_size(size) == text
