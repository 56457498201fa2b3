"""Warnings and failures, as planning and then a run come upon them."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from circuitkit.errors import InputError, printable
from circuitkit.study.setting import Setting

log = logging.getLogger(__name__)


class Failure(NamedTuple):
    """A row of the view `failures`."""

    cause: str
    model: str | None = None
    task: str | None = None
    circuit: str | None = None
    intervention: str | None = None


class Notes:
    def __init__(
        self, keep_going: bool, warnings: Iterable[str] = (), failures: Iterable[Failure] = ()
    ) -> None:
        self.keep_going, self.warnings, self.failures = keep_going, list(warnings), list(failures)

    def warn(self, message: str) -> None:
        """Each message is given once."""
        message = printable(message)
        if message not in self.warnings:
            self.warnings.append(message)
            log.warning("%s", message)

    def fail(self, cause: object, **place: str) -> None:
        """`place` has any other fields of a `Failure`."""
        failure = Failure(
            printable(str(cause)), **{key: printable(name) for key, name in place.items() if name}
        )
        if failure not in self.failures:
            self.failures.append(failure)

    @contextmanager
    def attempt(self, circuit: str, setting: Setting | None = None) -> Iterator[None]:
        """With `keep_going`, a bad circuit becomes a recorded failure."""
        try:
            yield
        except InputError as error:
            if not self.keep_going:
                raise
            place = {"model": setting.model.label, "task": setting.task.label} if setting else {}
            self.fail(error, circuit=circuit, **place)
