"""The bytes of a store's files: encoding them with a checksum, and telling whether they are sound."""

import json
import zlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import pyarrow
from pyarrow import parquet

# A file holds this mark and then the CRC-32 of the whole file, taken with those eight digits at 0.
_MARK = "circuitkit-crc:"
_BLANK = f"{_MARK}{0:08x}"
_FOOTER, _FOOTER_1 = b"circuitkit", b"circuitkit.blocks"
_FAULTS = (pyarrow.ArrowException, ValueError, KeyError, TypeError, AttributeError, OSError)


class CutShort(Exception):
    """The file is empty or ends early, as an interrupted copy does."""


class Altered(Exception):
    """The file opens, but does not hold what was written."""


def of_table(table: Any, footer: Mapping[str, Any] | None = None) -> bytearray:
    sink = pyarrow.BufferOutputStream()
    with parquet.ParquetWriter(sink, table.schema, store_schema=False, compression=_codecs(table)) as writer:
        writer.write_table(table, row_group_size=122_880)
        writer.add_key_value_metadata({_FOOTER: json.dumps(footer or {}), "checksum": _BLANK})
    return _sealed(sink.getvalue().to_pybytes())


def _codecs(table: Any) -> str:
    """Results are read in bulk, where Snappy is the faster."""
    return "snappy" if "y_circuit" in table.schema.names else "zstd"


def of_json(data: Mapping[str, Any], sealed: bool) -> bytes | bytearray:
    """The checksum goes under a key that a circuit file may have."""
    if sealed:
        return _sealed(json.dumps({**data, "description": _BLANK}).encode())
    return json.dumps(data, indent=1).encode()


def of_array(array: Any, facts: Mapping[str, Any]) -> bytearray:
    from safetensors.numpy import save

    return _sealed(
        save({"table": array}, {k: json.dumps(v) for k, v in facts.items()} | {"checksum": f'"{_BLANK}"'})
    )


def as_array(content: bytes) -> tuple[Any, dict[str, Any]]:
    from safetensors.numpy import load

    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return load(content)["table"], {name: json.loads(text) for name, text in header["__metadata__"].items()}


def _sealed(content: bytes) -> bytearray:
    sealed, at = bytearray(content), content.rindex(_BLANK.encode()) + len(_MARK)
    sealed[at : at + 8] = b"%08x" % zlib.crc32(content)
    return sealed


def _has_seal(content: bytes) -> bool:
    """Files of format 1 have none."""
    if (at := content.rfind(_MARK.encode()) + len(_MARK)) < len(_MARK):
        return False
    view = memoryview(content)
    if b"%08x" % zlib.crc32(view[at + 8 :], zlib.crc32(b"0" * 8, zlib.crc32(view[:at]))) != view[at : at + 8]:
        raise Altered
    return True


def check_table(content: bytes) -> dict[str, Any]:
    """Each `check_` function returns what planning needs to know of a sound file."""
    if len(content) < 12 or not content.endswith(b"PAR1"):
        raise CutShort
    try:
        sealed, file = _has_seal(content), parquet.ParquetFile(pyarrow.BufferReader(content))
        footer = file.metadata.metadata or {}
        if sealed:
            return dict(json.loads(footer[_FOOTER]))
        (table := file.read()).validate(full=True)
        if _FOOTER in footer:
            raise Altered
        if "y_circuit" not in table.schema.names:
            return {}
        return {"blocks": json.loads(footer[_FOOTER_1]), "broken": broken_keys(table)}
    except _FAULTS:
        raise Altered from None


def broken_keys(table: Any) -> list[str]:
    """Return the keys of the rows in which a value is NaN or infinite."""
    import numpy

    finite = numpy.isfinite([table[name].to_numpy() for name in table.schema.names if name.startswith("y_")])
    return [] if finite.all() else sorted(set(table["key"].filter(~finite.all(0)).to_pylist()))


def check_array(content: bytes) -> dict[str, Any]:
    import numpy
    from safetensors import SafetensorError

    try:
        array, _ = as_array(content)
    except (SafetensorError, *_FAULTS):
        raise CutShort from None
    _has_seal(content)
    return {"broken": not numpy.isfinite(array).all()}


def check_json(content: bytes) -> dict[str, Any]:
    _parsed(content)
    _has_seal(content)
    return {}


def check_lease(content: bytes) -> dict[str, Any]:
    check_json(content)
    return dict(json.loads(content))


def check_record(content: bytes) -> dict[str, Any]:
    record = _parsed(content)
    try:
        times = [record["started_at"], record["heartbeat"], record.get("finished_at", record["heartbeat"])]
        sound = (
            all(datetime.fromisoformat(time).tzinfo for time in times)
            and all(isinstance(record[name], str) for name in ("run_id", "study", "status", "host"))
            and all(isinstance(record.get(name, 0), int) for name in ("pid", "computed", "cached"))
            and isinstance(record.get("manifest", ""), str)
        )
    except _FAULTS:
        sound = False
    if not sound:
        raise Altered
    return dict(json.loads(json.dumps(record, ensure_ascii=False).encode(errors="replace")))


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        raise (Altered if content.rstrip().endswith(b"}") else CutShort) from None
