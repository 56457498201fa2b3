"""The commands for review: bundle and verify."""

from argparse import Namespace
from pathlib import Path

from circuitkit.bundles import packing, verifying
from circuitkit.cli.files import output_file
from circuitkit.files import MB
from circuitkit.report.terminal import plain
from circuitkit.study.request import open_study


def bundle(arguments: Namespace) -> None:
    out = output_file(arguments.out, ".zip")
    n_files = packing.bundle(open_study(arguments.study, arguments.store), out)
    print(f"Wrote {out}: {n_files:,} files, {out.stat().st_size / MB:,.1f} MB.")
    print("Your names for things, your prompts and any metric's source are in it as you wrote them.")


def verify(arguments: Namespace) -> int:
    file = Path(arguments.file).expanduser()
    found = verifying.verify(file, arguments.all, arguments.seed, arguments.trust_code, arguments.device)
    if not found.differences:
        print("The bundle has no results to check.")
        return 1
    print(f"Recomputed {found.n_checked:,} of {found.n_results:,} results, with {found.n_values:,} values.")
    largest = max(found.differences)
    print(plain(f"The largest difference is {largest.size:.2g} ({largest.place})."))
    beyond = sorted((one for one in found.differences if not one.size <= one.allowed), reverse=True)
    for one in beyond[:10]:
        print(plain(f"Beyond rounding: {one.size:.2g}, where {one.allowed:.2g} is allowed ({one.place})."))
    for name in found.edited[:10]:
        print(plain(f"{name} does not follow from the bundle's values. It was changed after it was packed."))
    for sentence in found.unchecked:
        print(plain(sentence))
    n_wrong = len(beyond) + len(found.edited)
    print(f"{n_wrong:,} do not agree." if n_wrong else "All agree, up to rounding.")
    return int(bool(n_wrong))
