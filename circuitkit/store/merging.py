"""Adding one store's runs and results to another. It can be killed at any moment, and run again."""

from collections.abc import Container

from circuitkit.errors import InputError
from circuitkit.store.folder import Folder
from circuitkit.store.leases import leased
from circuitkit.store.migrations import audits
from circuitkit.store.records import Fields, has_died, read_records, removal_notes
from circuitkit.store.removal import used_by
from circuitkit.store.results import baseline_files, read_baselines, rewrite, stored_results
from circuitkit.store.views import write_script

ROUNDING = 0.05  # of the largest baseline, which leaves room for bfloat16
# What decides a metric's keys comes first, so that no value arrives under a key that is out of date.
_METRIC_KINDS = ("reads", "renewals")
_OTHER_KINDS = (
    "baselines",
    "prompts",
    "predictions",
    "attributions",
    "texts",
    "manifests",
    "graphs",
    "marks",
    "inputs",
)


def merge(source: Folder, target: Folder) -> tuple[int, int]:
    """Return how many runs and results were new.

    Nothing is written to the source, so it may change meanwhile. Files are therefore copied until a pass
    finds none lacking. Records go last, so that a run shows only when it is whole.
    """
    _check_sound(source)
    _check_metrics_agree(source, target)
    with leased(target, "a merge") as lease:
        new_results: set[str] = set()
        while True:
            records = read_records(source)
            try:
                n_files = _copy_files(source, target, _METRIC_KINDS)
                copied = _copy_results(source, target, new_results)
                n_files += _copy_files(source, target, _OTHER_KINDS)
            except FileNotFoundError:  # by a compaction or a removal
                continue
            if not (n_files or copied) and records.keys() <= read_records(source).keys():
                break
        _check_sound(source)
        known, removals = read_records(target), sorted(removal_notes(target))
        runs = [record for run_id, record in records.items() if _is_news(record, known.get(run_id))]
        for record in runs:
            lease.confirm()
            target.write_json("runs", record["run_id"], record | {"outlives": removals})
        audits.migrate(target)
        write_script(target)
    return len(runs), len(new_results)


def copy_what_is_used(source: Folder, target: Folder, record: Fields) -> None:
    """Copy the values and graphs of one run, without its record or manifest: a run there finds them
    cached.
    """
    keys, files = used_by(source, [record])
    target.create()
    for kind in ("baselines", "graphs", "texts", *_METRIC_KINDS):
        for key in source.survey(kind):
            if kind in _METRIC_KINDS or f"{kind}/{key}" in files:
                target.write(kind, key, source.path(kind, key).read_bytes())
    _copy_results(source, target, set(), keys)


def _check_sound(source: Folder) -> None:
    for kind in ("runs", "results", *_METRIC_KINDS, *_OTHER_KINDS):
        source.survey(kind)
    if source.altered:
        raise InputError(
            f"{source.location}/{min(source.altered)} is damaged. Run its study again there, and then merge."
        )


def _check_metrics_agree(source: Folder, target: Folder) -> None:
    for key in source.survey("reads").keys() & target.survey("reads").keys():
        theirs = source.read_json("reads", key)
        if theirs["hash"] != target.read_json("reads", key)["hash"]:
            raise InputError(
                f"{source.location} and {target.location} first saw different versions of {theirs['path']}, "
                "which a metric reads, so their values cannot be told apart. Keep the two stores apart."
            )
    if differing := _n_other_baselines(source, target):
        raise InputError(
            f"{source.location} and {target.location} have different values for the same {differing:,} "
            "examples, model and metric, so the merged runs would show values that they never had. A metric "
            "changed in a way that its key cannot see. Remove its studies from the store that is out of date."
        )


def _n_other_baselines(source: Folder, target: Folder) -> int:
    """Count the examples whose baselines in the two stores differ by more than any device's rounding."""
    files = [baseline_files(folder.survey("baselines"), finite=True) for folder in (source, target)]
    keys = [key for key, name in files[0].items() if files[1].get(key, name) != name]
    try:
        theirs = read_baselines(source, {files[0][key] for key in keys})
        ours = read_baselines(target, {files[1][key] for key in keys})
    except FileNotFoundError:  # a removal has taken some
        return _n_other_baselines(source, target)
    sides = ("y_clean", "y_corrupt")
    largest = max((abs(ours[key][side]) for key in keys for side in sides), default=0)
    gaps = (max(abs(theirs[key][side] - ours[key][side]) for side in sides) for key in keys)
    return sum(gap > ROUNDING * largest for gap in gaps)


def _copy_files(source: Folder, target: Folder, kinds: tuple[str, ...]) -> int:
    """Return how many the target lacked."""
    n_files = 0
    for kind in kinds:
        keys = sorted(source.survey(kind).keys() - target.survey(kind).keys())
        for key, path in zip(keys, source.paths(kind, keys), strict=True):
            target.write(kind, key, path.read_bytes())
        n_files += len(keys)
    return n_files


def _copy_results(
    source: Folder, target: Folder, new_results: set[str], only: Container[str] | None = None
) -> bool:
    """Copy the blocks that the target lacks, of all results or `only` some. Return whether there were any.

    Their keys are added to `new_results`.
    """
    had, copied = stored_results(target), dict[str, frozenset[int]]()
    for file in stored_results(source).files:
        lacking = {}
        for key, numbers in file.blocks.items():
            if only is not None and key not in only:
                continue
            if wanted := numbers - had.blocks(key) - copied.get(key, frozenset()):
                lacking[key] = wanted
                copied[key] = wanted | copied.get(key, frozenset())
        if lacking:
            rewrite(target, [(source.read_table("results", file.name), lacking)])
            new_results.update(lacking)
    return bool(copied)


def _is_news(record: Fields, known: Fields | None) -> bool:
    """A run that is still going is left for a later merge."""
    if record["status"] == "running":
        return known is None and has_died(record)
    return known is None or (known["status"] in ("running", "lost") and known["status"] != record["status"])
