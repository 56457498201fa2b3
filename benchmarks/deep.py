"""A random model of 80 layers of 64 heads, which has 40 million edges: memory, against what `check` says."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import gpt2
from benchmarks.command import circuitkit, working_folder, write_study
from benchmarks.measure import alone, print_machine, print_table

SHAPE = {"n_layer": 80, "n_head": 64, "n_embd": 128, "n_inner": 256, "n_positions": 64}
ENTRIES: dict[str, dict[str, Any]] = {
    "50 neurons": {"discover": "eap", "level": "neuron", "nodes": 50},
    "200 edges": {"discover": "eap", "edges": 200, "greedy": True},
}


def save(folder: Path) -> None:
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(**SHAPE)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(gpt2.MODEL).save_pretrained(folder)


def promised_mb(study: Path) -> int:
    command = [str(Path(sys.executable).with_name("circuitkit")), "check", str(study)]
    said = " ".join(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    return int(re.findall(r"([0-9,]+) MB in all", said)[0].replace(",", ""))


def main() -> None:
    print_machine()
    with working_folder(__doc__) as folder:
        alone(save, model := folder / "model")
        rows = []
        for name, entry in ENTRIES.items():
            keys = {"model": str(model), "task": "ioi", "n_examples": 8, "interventions": "patching"}
            study = write_study(
                folder, entry.get("level", "edge"), keys | {"circuits": [entry | {"n_examples": 8}]}
            )
            promised, run = promised_mb(study), circuitkit("run", study)
            page = circuitkit("report", "--store", study, "--html", folder / "page.html")
            rows.append([name, promised, run.peak_mb, run.seconds, page.peak_mb, page.seconds])
    print_table("Discovery and the page", ["circuit", "check, MB", "run, MB", "s", "page, MB", "s"], rows)


if __name__ == "__main__":
    main()
