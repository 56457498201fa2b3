"""Prefect's server in a process that ends when its input closes, as it does when the parent dies."""

import gc
import os
import socket
import sys
import threading
import time
from collections.abc import Callable

GRACE_SECONDS = 3


def serve(listener: socket.socket, lasting: bool) -> None:
    stopping: list[Callable[[], None]] = []

    def stop_with_parent() -> None:
        sys.stdin.read()
        for stop in stopping:
            stop()
        os._exit(0)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    gc.disable()  # a third of the time of these imports would go to the collector
    import uvicorn
    from filelock import FileLock
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    home = get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)
    starting = FileLock(home / "circuitkit.lock", thread_local=False)  # two must not migrate one database

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            stopping.append(self.stop)
            with starting:
                await super().startup(sockets)
            if not lasting:  # the run has waited for its records, and SQLite needs no farewell
                stopping.clear()
            gc.freeze()
            gc.enable()

        def stop(self) -> None:
            self.should_exit = True
            time.sleep(GRACE_SECONDS)

    Server(uvicorn.Config(create_app(ephemeral=not lasting), log_level="error")).run([listener])
    os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), lasting=sys.argv[2] == "1")
