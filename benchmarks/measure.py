"""Timing, memory and tables. This imports only torch, so that it runs wherever the engine does."""

import platform
import resource
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, TypeVar

import torch

K = TypeVar("K")
T = TypeVar("T")
Work = Callable[[], object]


def seconds(work: Work) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    began = now()
    work()
    return now() - began


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """Its result, and its seconds."""
    results = []
    taken = seconds(lambda: results.append(work()))
    return results[0], taken


def best_of(works: Mapping[K, Work], rounds: int = 3) -> dict[K, float]:
    """The works take turns, so that a slow spell of the machine falls on all of them."""
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: min(one[name] for one in times) for name in works}


def plain_forward(model: Any, prompts: Sequence[Sequence[int]]) -> Work:
    """The unit: Hugging Face's model on prompts of one length, with logits for the last token only."""
    tokens = torch.tensor(prompts, device=model.device)
    return torch.inference_mode()(lambda: model(tokens, logits_to_keep=1, use_cache=False))


def in_mb(max_rss: int) -> float:
    return max_rss / 1e6 * (1 if sys.platform == "darwin" else 1024)


def peak_mb() -> float:
    return in_mb(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def other_process() -> ProcessPoolExecutor:
    """A fork server's children do not inherit this one's peak memory."""
    return ProcessPoolExecutor(1, get_context("forkserver"))


def alone(function: Callable[..., T], *arguments: object) -> T:
    with other_process() as process:
        return process.submit(function, *arguments).result()


def print_table(title: str, header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, ready for the docs."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(_cell, row)), "|", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def print_machine() -> None:
    cpu = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    print(f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}")
