"""The two splices, which carry the circuit's outputs from one run of a pair into the other."""

from dataclasses import replace

from circuitkit.interventions.patching import PATCHING

DENOISING = replace(
    PATCHING,
    name="denoising",
    rank=6,
    phrase="its clean value, in the run on the corrupt prompt",
    colour="#56b4e9",
    is_splice=True,
    on_corrupt=True,
)
NOISING = replace(
    PATCHING,
    name="noising",
    rank=7,
    phrase="its corrupt value, in the run on the clean prompt",
    colour="#8c6d31",
    is_splice=True,
)
