"""F, its interval and its judgement. `definitions.sql` has the one definition of each."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from circuitkit.interventions import ABLATIONS, INTERVENTIONS, is_splice
from circuitkit.interventions.steering import STEER
from circuitkit.metrics.spec import BUILT_IN

STRONG, MODERATE = 0.8, 0.5  # where the bands begin
OVERSHOOTS = 1.2  # an interval wholly above this makes the verdict `overshoots`
EMPTY_MATTERS = 0.2  # from this F of the empty circuit, the report shows `above_empty` too
DEGENERATE_BELOW = 1e-6


@cache
def macros() -> str:
    """Return the script that defines them in DuckDB, after the constants that it shares with Python."""
    choosing = [name for name, metric in BUILT_IN.items() if metric.chance is not None]
    splices = _listed(filter(is_splice, INTERVENTIONS))
    constants = [
        f"CREATE MACRO _strong() AS {STRONG};",
        f"CREATE MACRO _moderate() AS {MODERATE};",
        f"CREATE MACRO _overshoots() AS {OVERSHOOTS};",
        f"CREATE MACRO _is_ablation(name) AS name IN {_listed(ABLATIONS)};",
        f"CREATE MACRO _is_splice(name) AS name IN {splices} OR starts_with(name, '{STEER} ');",
        f"CREATE MACRO _is_positive_if_correct(metric) AS metric IN {_listed(choosing)};",
    ]
    return "\n".join([*constants, (Path(__file__).parent / "definitions.sql").read_text("utf-8")])


def _listed(names: Iterable[str]) -> str:
    return "[" + ", ".join(f"'{name}'" for name in names) + "]"
