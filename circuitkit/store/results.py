"""Result files. Each holds whole blocks of examples, and lists them in its footer."""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from pyarrow import parquet

from circuitkit.store.folder import Folder
from circuitkit.store.schemas import write_table

_FOOTER = "circuitkit.blocks"
Blocks = Mapping[str, set[int]]  # a result's key -> the numbers of its blocks


def write_results(folder: Folder, table: Any, blocks: Blocks, moment: str | None = None) -> None:
    """Names sort by time. Where two files hold the same block, the views take the earlier one."""
    grouped = defaultdict(list)
    for key, numbers in blocks.items():
        grouped[tuple(sorted(numbers))].append(key)
    name = f"{moment or f'{time.time_ns():020}'}-{uuid.uuid4().hex[:12]}"
    write_table(folder.path("results", name), table, {_FOOTER: json.dumps(list(grouped.items()))})


def stored_blocks(folder: Folder, paths: list[Path] | None = None) -> Blocks:
    blocks = defaultdict(set)
    for path in folder.files("results") if paths is None else paths:
        for numbers, keys in folder.open(path, read_footer) or ():
            for key in keys:
                blocks[key].update(numbers)
    return blocks


def read_footer(path: Path) -> list[tuple[list[int], list[str]]]:
    stat = path.stat()
    return _footer(path, stat.st_size, stat.st_mtime_ns)


@lru_cache(maxsize=65536)
def _footer(path: Path, size: int, modified: int) -> list[tuple[list[int], list[str]]]:
    return list(json.loads(parquet.read_metadata(path).metadata[_FOOTER.encode()]))
