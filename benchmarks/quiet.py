"""Keeping the model libraries' chatter off the terminal while they load something."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Download bars stay. What the libraries would warn of, such as missing weights, we check ourselves."""
    from transformers.utils import logging as hf_logging

    def no_bar(factory: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        return hf_logging.EmptyTqdm(*args, **kwargs)

    disabled, hook = logging.root.manager.disable, hf_logging.set_tqdm_hook(no_bar)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
        hf_logging.set_tqdm_hook(hook)
