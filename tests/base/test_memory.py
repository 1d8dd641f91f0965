"""The memory that a process may use, under control groups that are laid out in a temporary folder."""

from types import SimpleNamespace

import pytest
import torch

from rollyard.base import memory
from rollyard.base.memory import main_memory
from rollyard.control import models
from rollyard.engine.model.hardware import free_memory, memory_use

MACHINE = (1000, 800)
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts this process in a control group. `groups` has the files of each group, by its path under the mount point."""
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=MACHINE[0], available=MACHINE[1]))
    monkeypatch.setattr(memory, "_PROC_SELF", tmp_path)

    def enter(version, own_group, groups, mounted="/"):
        root = tmp_path / "groups"
        mounts = ["22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
        if version == 2:
            memberships = [f"0::{own_group}"]
            mounts.append(f"30 22 0:26 {mounted} {root} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate")
        else:
            memberships = ["5:cpu,cpuacct:/other", f"4:memory:{own_group}", "0::/"]
            mounts.append(f"31 22 0:27 / {tmp_path}/cpu rw - cgroup cgroup rw,cpu,cpuacct")
            mounts.append(f"32 22 0:28 {mounted} {root} rw - cgroup cgroup rw,memory")
            mounts.append(f"33 22 0:29 / {tmp_path}/unified rw - cgroup2 cgroup2 rw")
        (tmp_path / "cgroup").write_text("\n".join(memberships) + "\n")
        (tmp_path / "mountinfo").write_text("\n".join(mounts) + "\n")
        for group, files in groups.items():
            (root / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (root / group / f"memory.{name}").write_text(f"{content}\n")

    return enter


def v1(limit, used, stat="rss 1"):
    return {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}


def v2(limit, used, stat="anon 1", high="max"):
    return {"max": limit, "high": high, "current": used, "stat": stat}


CASES = {
    "v2": (2, "/", {"": v2(400, 100)}, (400, 300)),
    "v1": (1, "/", {"": v1(400, 100)}, (400, 300)),
    "v2 without a limit": (2, "/", {"": v2("max", 100)}, MACHINE),
    "v1 without a limit": (1, "/", {"": v1(V1_UNLIMITED, 100)}, MACHINE),
    "no memory controller": (2, "/a", {"a": {}}, MACHINE),
    "no statistics": (1, "/", {"": {"limit_in_bytes": 400, "usage_in_bytes": 100}}, (400, 300)),
    "a limit above the machine's": (2, "/", {"": v2(5000, 100)}, MACHINE),
    "a machine that is fuller than the group": (2, "/", {"": v2(950, 50)}, (950, 800)),
    "v2's page cache, but not shared memory": (2, "/", {"": v2(400, 390, "file 300\nshmem 50\nactive_file 100\ninactive_file 150")}, (400, 260)),
    "v1's page cache": (1, "/", {"": v1(400, 390, "active_file 1\ntotal_active_file 100\ntotal_inactive_file 150")}, (400, 260)),
    "v2's limit further out": (2, "/job/step/task", {"job": v2(400, 350), "job/step": v2(300, 20), "job/step/task": v2("max", 10)}, (300, 50)),
    "v1's limit further out": (1, "/job/step", {"job": v1(400, 350), "job/step": v1(V1_UNLIMITED, 10)}, (400, 50)),
    "v1's limit out of sight": (1, "/", {"": v1(V1_UNLIMITED, 100, "hierarchical_memory_limit 400")}, (400, 300)),
    "another group's limit": (2, "/a", {"a": v2("max", 10), "b": v2(100, 10)}, MACHINE),
    "a throttle": (2, "/", {"": v2(400, 100, high=250)}, (250, 150)),
    "use above the throttle": (2, "/", {"": v2("max", 300, high=250)}, (250, 0)),
}  # fmt: skip


@pytest.mark.parametrize(("version", "own_group", "groups", "expected"), CASES.values(), ids=CASES)
def test_memory_is_the_least_that_the_machine_and_every_group_allow(container, version, own_group, groups, expected):
    container(version, own_group, groups)
    assert main_memory() == expected


def test_a_container_may_have_only_its_own_group_mounted(container):
    container(1, "/docker/abc/inner", {"": v1(400, 100), "inner": v1(350, 10)}, mounted="/docker/abc")
    assert main_memory() == (350, 300)


def test_a_system_without_control_groups_has_the_machines_memory(container):
    assert main_memory() == MACHINE


def test_the_cache_the_check_and_the_list_of_models_all_see_the_limit(container, monkeypatch):
    container(2, "/", {"": v2(400, 100)})
    monkeypatch.setattr("shutil.which", lambda _: None)
    assert free_memory(torch.device("cpu")) == 300
    assert memory_use(torch.device("cpu"))[1] == 400
    assert models._detect_device() == ("cpu", 400)
