"""A study's `expect`, checked before any work for rules that could never be breached."""

import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import duckdb

from circuitkit.analyses import ANALYSES
from circuitkit.errors import InputError, at
from circuitkit.interventions import ABLATIONS
from circuitkit.store.store import read
from circuitkit.study.schema import Expectation, Study

_OF_CIRCUITS = ("scores", "scores_by", "examples", "circuits", "edges")
_OF_PAIRS = ("comparisons", "compare", "overlap")
_OF_RANDOM_CIRCUITS = r"(?i)\b(p_value|random_(mean|min|max|scores))\b"


class ScoreName(NamedTuple):
    model: str
    task: str
    circuit: str
    intervention: str


class ViewRequirement(NamedTuple):
    """What a study must have for a view to get rows."""

    what: str
    met: bool


def check_expectations(study: Study, planned: Sequence[ScoreName], scored_graphs: bool) -> None:
    """`scored_graphs` is whether any of its circuits has scores."""
    needs = view_needs(study, planned, scored_graphs)
    for number, expectation in enumerate(study.expect):
        with at(f"`expect[{number}]`"):
            if expectation.sql:
                _check_query(study, expectation.sql, needs)
            else:
                _check_filters(expectation, planned)


def matches(expectation: Expectation, name: ScoreName) -> bool:
    pairs = ((getattr(expectation, key), text) for key, text in name._asdict().items())
    return all(glob in (None, text) or fnmatchcase(text, glob) for glob, text in pairs)


def _check_filters(expectation: Expectation, planned: Sequence[ScoreName]) -> None:
    if any(matches(expectation, name) for name in planned):
        return
    filters = [key for key in ScoreName._fields if getattr(expectation, key)]
    known = {key: sorted({getattr(name, key) for name in planned}) for key in filters}
    listed = "; ".join(f"{key}: {', '.join(values[:20])}" for key, values in known.items())
    raise InputError(f"this matches no score of the study ({listed or 'no circuits'}). Correct it.")


def _check_query(study: Study, sql: str, needs: dict[str, ViewRequirement]) -> None:
    views = read(None, partial(_bound_views, sql))
    for view in sorted(views & needs.keys()):
        if not needs[view].met:
            raise InputError(
                f"the query reads `{view}`, which this study never fills, so it could not fail. That takes "
                f"{needs[view].what}: add it, or remove the expectation."
            )
    no_draws = study.controls is not None and study.controls.random == 0
    if "controls" in views and no_draws and (column := re.search(_OF_RANDOM_CIRCUITS, sql)):
        raise InputError(
            f"the query reads `{column[0]}`, which needs random circuits. Raise `controls.random`."
        )


def view_needs(study: Study, planned: Sequence[ScoreName], scored_graphs: bool) -> dict[str, ViewRequirement]:
    """Say what each view needs, if a healthy run can leave it empty only because the study does not ask for
    it.
    """
    n_circuits, asked = len({name.circuit for name in planned}), study.analyses
    has_mask = any(entry.discover and entry.method.trains for entry in study.circuits)
    needs = dict.fromkeys(_OF_CIRCUITS, ViewRequirement("`circuits`", n_circuits > 0))
    needs |= dict.fromkeys(_OF_PAIRS, ViewRequirement("two `circuits`", n_circuits > 1))
    for name, analysis in ANALYSES.items():
        need = ViewRequirement(f"`{name}`", name in asked)
        if analysis.on_scores:
            need = ViewRequirement(f"`{name}` and a scored graph", name in asked and scored_graphs)
        needs |= dict.fromkeys(re.findall(r"CREATE VIEW (\w+)", analysis.sql), need)
    return needs | {
        "pillars": ViewRequirement("an ablation", any(name.intervention in ABLATIONS for name in planned)),
        "maps": ViewRequirement("`maps` or `paths`", bool(study.maps or study.paths)),
        **dict.fromkeys(("attention", "direct_effects"), ViewRequirement("`attention`", study.attention)),
        "side_effects": ViewRequirement("`side_effects`", bool(study.side_effects)),
        "generations": ViewRequirement("`task.generate`", any(task.generate for task in study.task)),
        "audit": ViewRequirement("`audit`", bool(study.tests)),
        "variants": ViewRequirement(
            "`controls`, `knockouts` or another test", bool(asked or study.tests or has_mask)
        ),
        "edits": ViewRequirement("a circuit with a `base`", any(entry.base for entry in study.circuits)),
        "training": ViewRequirement("`discover: mask`", has_mask),
        "alternatives": ViewRequirement("`avoid`", any(entry.avoid for entry in study.circuits)),
        "attributions": ViewRequirement("`discover` or a scored graph", scored_graphs),
    }


def _bound_views(sql: str, database: duckdb.DuckDBPyConnection) -> set[str]:
    try:
        kinds = [statement.type for statement in database.extract_statements(sql)]
        if kinds != [duckdb.StatementType.SELECT]:
            raise InputError("`sql` must be one SELECT, whose rows are the breaches. Write it as one.")
        database.sql(sql)
    except duckdb.Error as error:
        raise InputError(f"the SQL cannot be run: {error}") from None
    return views_read(sql, database)


def views_read(sql: str, database: duckdb.DuckDBPyConnection) -> set[str]:
    """Return the views and table macros that a query names, by DuckDB's own parser."""
    [(tree,)] = database.execute("SELECT json_serialize_sql($1)", [sql]).fetchall()
    named, defined = set[str](), set[str]()
    for node in _objects_in(json.loads(tree)):
        if node.get("type") == "BASE_TABLE":
            named.add(node["table_name"].lower())
        elif node.get("type") == "TABLE_FUNCTION":
            named.add(node["function"]["function_name"].lower())
        defined.update(entry["key"].lower() for entry in node.get("cte_map", {}).get("map", ()))
    return named - defined


def _objects_in(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for branch in tree:
            yield from _objects_in(branch)
