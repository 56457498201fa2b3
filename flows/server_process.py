"""Prefect's server in a process that ends when its input closes, as it does when the parent dies."""

import os
import socket
import sys
import threading
import time

import uvicorn
from filelock import FileLock
from prefect.server.api.server import create_app
from prefect.settings import get_current_settings

GRACE_SECONDS = 3


def serve(listener: socket.socket, lasting: bool) -> None:
    home = get_current_settings().home
    home.mkdir(parents=True, exist_ok=True)
    starting = FileLock(home / "circuitkit.lock", thread_local=False)  # two must not migrate one database

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with starting:
                await super().startup(sockets)

    server = Server(uvicorn.Config(create_app(ephemeral=not lasting, final=True), log_level="error"))

    def stop_with_parent() -> None:
        sys.stdin.read()
        server.should_exit = True
        time.sleep(GRACE_SECONDS)
        os._exit(0)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    server.run([listener])
    os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), lasting=sys.argv[2] == "1")
