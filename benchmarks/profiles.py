"""Where the time of a circuit and of an exact trial goes, and how many multiplications each must do."""

import math
from collections import Counter
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import gpt2
from benchmarks.measure import Work, best_of, plain_forward, print_machine, print_table
from benchmarks.search import exact_trials
from circuitkit.backends.fast.compile import compile_all
from circuitkit.backends.fast.runners import CompiledRunner
from circuitkit.engine.layout import Layout
from circuitkit.engine.replacement import Replacer

# A matmul's name in the profile -> the place of its two factors among its arguments.
MATMULS = {"mkldnn::_linear_pointwise": 0, "aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1}
PARTS = {
    "matmuls": set(MATMULS),
    "readers' sums": {"aten::_embedding_bag_forward_only", "aten::_embedding_bag"},
    "norms": {"aten::native_layer_norm"},
    "copies": {"aten::copy_", "aten::index_select", "aten::index", "aten::_index_put_impl_", "aten::cat"},
}
N_TRIALS = 8


def profiled(work: Work) -> tuple[Counter[str], int]:
    """The seconds in each part, and the multiplications in matmuls."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recording:
        work()
    seconds, multiplications = Counter[str](), 0
    for event in recording.key_averages(group_by_input_shape=True):
        part = next((part for part, names in PARTS.items() if event.key in names), "the rest")
        seconds[part] += event.self_cpu_time_total / 1e6
        if event.key in MATMULS:
            left, right = event.input_shapes[MATMULS[event.key] :][:2]
            multiplications += event.count * math.prod(left) * math.prod(right[-2:]) // left[-1]
    return seconds, multiplications


@torch.inference_mode()
def main() -> None:
    print_machine()
    weights, examples, circuits = gpt2.load()
    programs = [compile_all(weights, [circuits[name]])[0] for name in gpt2.TOP]
    layout = Layout(examples, weights.device, paired=True)
    batch = CompiledRunner(weights, programs).prepare(layout, Replacer("patching"))
    unit = plain_forward(gpt2.hugging_face_model(), [example.clean for example in examples])
    works: dict[str, list[Work]] = {
        "a plain forward": [unit],
        "the mean of the six circuits": [partial(batch.last_streams, program) for program in programs],
        "an exact edge trial": exact_trials(weights, examples, N_TRIALS),
    }
    one, (_, in_a_forward), rows = best_of({"": unit})[""], profiled(unit), []
    for name, calls in works.items():
        cost = sum(best_of(dict(enumerate(calls)), rounds=2).values()) / len(calls) / one
        profiles = [profiled(call) for call in calls]
        seconds = sum((parts for parts, _ in profiles), Counter[str]())
        arithmetic = sum(count for _, count in profiles) / len(calls) / in_a_forward
        shares = [f"{seconds[part] / seconds.total():.0%}" for part in (*PARTS, "the rest")]
        rows.append([name, cost, arithmetic, *shares])
    print_table("Profiles", ["", "plain forwards", "multiplications", *PARTS, "the rest"], rows)


if __name__ == "__main__":
    main()
