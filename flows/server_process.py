"""Prefect's server in a process that ends when its input closes, as it does when the parent dies.

Its one line of output is its address.
"""

import gc
import os
import shutil
import socket
import sqlite3
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from importlib.metadata import version
from pathlib import Path

UI_PORT, GRACE_SECONDS = 4200, 3


class TemporaryDatabase:
    """It is in the machine's own temporary folder: SQLite is not safe on NFS, where home folders often are.

    It starts as a copy of a blank one from the user's cache folder, since making the tables takes seconds.
    """

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="circuitkit-prefect-"))
        self._path = self._folder / "prefect.db"

    def set_up(self) -> None:
        from circuitkit.memo import cache_folder

        self._blank = cache_folder() / f"prefect-{version('prefect')}.db"
        with suppress(FileNotFoundError):
            shutil.copyfile(self._blank, self._path)
        os.environ.pop("PREFECT_API_DATABASE_CONNECTION_URL", None)
        os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = f"sqlite+aiosqlite:///{self._path}"
        os.environ["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "false"
        os.environ["PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION"] = "false"

    def keep_blank(self) -> None:
        """Keep a copy of the database once it has its tables, and before any request."""
        from circuitkit.files import write_bytes

        if self._blank.exists():
            return
        with closing(sqlite3.connect(self._path)) as database:
            database.execute("VACUUM INTO ?", [str(copy := self._folder / "blank.db")])
        with suppress(OSError):  # the next server then makes its own tables
            write_bytes(self._blank, copy.read_bytes())

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError:  # the port is taken
        listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits for 40 ms
    return listener


def _home_lock() -> AbstractContextManager[object]:
    """Two lasting servers must not migrate one database."""
    from filelock import FileLock
    from prefect.settings import get_current_settings

    home = get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)
    return FileLock(home / "circuitkit.lock", thread_local=False)


def serve(lasting: bool) -> None:
    listener = _listener(UI_PORT if lasting else 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
    print(url, flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe from here on
    os.environ |= {"PREFECT_SERVER_UI_API_URL": url, "PREFECT_SERVER_UI_ENABLED": str(lasting)}
    temporary = None if lasting else TemporaryDatabase()
    stopping: list[Callable[[], None]] = [temporary.delete] if temporary else []

    def stop_with_parent() -> None:
        sys.stdin.read()
        for stop in stopping:
            stop()
        os._exit(0)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    gc.disable()  # a third of the time of these imports would go to the collector
    if temporary:
        temporary.set_up()
    import uvicorn
    from prefect.server.api.server import create_app

    class WatchedServer(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            if lasting:
                stopping.append(self.stop)
            with _home_lock() if lasting else nullcontext():
                await super().startup(sockets)
            if temporary and self.started:
                temporary.keep_blank()
            gc.freeze()
            gc.enable()

        def stop(self) -> None:
            self.should_exit = True
            time.sleep(GRACE_SECONDS)

    try:
        WatchedServer(uvicorn.Config(create_app(ephemeral=not lasting), log_level="error")).run([listener])
    finally:
        if temporary:
            temporary.delete()
    os._exit(0)


if __name__ == "__main__":
    serve(lasting=sys.argv[1] == "lasting")
