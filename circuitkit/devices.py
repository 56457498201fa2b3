"""Checking a device's name without importing torch."""

import re

from circuitkit.errors import InputError, shown


def check_device(name: str | None) -> None:
    if name is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise InputError(f"{shown(name)} is not a device that the engine runs on. Use cpu, cuda or cuda:N.")
