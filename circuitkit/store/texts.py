"""Files of generated texts. Each has one block of examples."""

from collections.abc import Iterable, Mapping, Sequence

from circuitkit.store.folder import Folder


def write_texts(
    folder: Folder, file: str, key: str, subject: str, rows: Iterable[tuple[int, str, Sequence[str]]]
) -> None:
    """Each row has an example's number, its own key and its texts."""
    table = [{"texts": key, "example": example, "key": own, "drawn": drawn} for example, own, drawn in rows]
    folder.write_table("texts", file, table, {"subject": subject})


def by_example(folder: Folder, files: Iterable[str]) -> dict[int, list[str]]:
    rows = (row for file in files for row in folder.read_table("texts", file).to_pylist())
    return {row["example"]: row["drawn"] for row in rows}


def by_own_key(folder: Folder, subject: str) -> Mapping[str, list[str]]:
    """Return all that has been generated of one subject, on any examples."""
    files = (file for file, facts in folder.survey("texts").items() if facts.get("subject") == subject)
    return {
        row["key"]: row["drawn"] for file in files for row in folder.read_table("texts", file).to_pylist()
    }
