"""How much main memory this process may use. A SLURM job or a container gets less than its machine has."""

from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def memory_limit() -> int:
    return min([int(psutil.virtual_memory().total), *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """Read the limits of its own group and of each above it: SLURM limits the job, and runs a task beneath
    that.

    A line of `OWN_CGROUPS` is `number:controllers:path`. Version 2 lists no controllers.
    """
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.is_file() else []
    for line in lines:
        names: tuple[str, ...]
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, names = CGROUPS, ("memory.max", "memory.high")
        elif "memory" in controllers.split(","):
            root, names = CGROUPS / "memory", ("memory.limit_in_bytes",)
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            for file in (root / group / name for name in names):
                if file.is_file() and (text := file.read_text().strip()).isdecimal():  # else it is `max`
                    yield int(text)
