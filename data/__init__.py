"""Built-in tasks, circuits and studies."""

from pathlib import Path

FOLDER = Path(__file__).parent


def files(kind: str) -> dict[str, Path]:
    """Return the built-in `circuits` or `studies`, by name."""
    return {path.stem: path for path in sorted((FOLDER / kind).iterdir()) if path.is_file()}
