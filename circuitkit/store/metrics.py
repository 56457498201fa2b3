"""What a store knows of a user's metric, beyond its source. Both things are part of the metric's key.

`metric` is the hash of that source.
"""

from circuitkit.files import digest
from circuitkit.store.folder import Folder


def first_reads(folder: Folder, metric: str) -> dict[str, str]:
    """Return the files that it has been seen to read, each with its hash at that first sight."""
    ours = [key for key in folder.entries("reads") if key.startswith(metric[:16])]
    notes = (folder.read_json("reads", key) for key in folder.survey("reads", ours))
    return {note["path"]: note["hash"] for note in notes}


def note_read(folder: Folder, metric: str, path: str, content: str) -> None:
    if not folder.has("reads", key := metric[:16] + digest(path)[:16]):
        folder.write_json("reads", key, {"path": path, "hash": content})


def renewals(folder: Folder, metric: str) -> set[str]:
    """Return a name for each time that `--fresh` has said that it may have changed in a way that no key sees.

    The key takes them all, in no order. So when two stores that were renewed apart are merged, the values
    of neither are trusted, and no clock has to say which is the later.
    """
    return {key[16:] for key in folder.entries("renewals") if key.startswith(metric[:16])}


def note_renewal(folder: Folder, metric: str, renewal: str, run_id: str) -> None:
    """`renewal` is 16 hexadecimal digits."""
    folder.write_json("renewals", metric[:16] + renewal, {"run_id": run_id})
