"""The files that a user's metric has been seen to read, each with its hash at that first sight."""

from circuitkit.files import digest
from circuitkit.store.folder import Folder


def first_reads(folder: Folder, metric: str) -> dict[str, str]:
    ours = [key for key in folder.entries("reads") if key.startswith(metric[:16])]
    notes = (folder.read_json("reads", key) for key in folder.survey("reads", ours))
    return {note["path"]: note["hash"] for note in notes}


def note_read(folder: Folder, metric: str, path: str, content: str) -> None:
    if not folder.has("reads", key := metric[:16] + digest(path)[:16]):
        folder.write_json("reads", key, {"path": path, "hash": content})
