"""Keeping the author's folders out of what is shared."""

import re

# The folders of an absolute path. Their names may have spaces inside.
_FOLDERS = re.compile(r"""(?<![\w:/.<*~-])~?/(?:[^\s/:,;()`'"](?:[^\n/:,;()`'"]*[^\s/:,;()`'"])?/)+""")


def without_folders(text: str) -> str:
    """Each absolute path in it is cut down to its last name."""
    return _FOLDERS.sub("", text)
