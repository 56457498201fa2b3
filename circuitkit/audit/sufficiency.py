"""Sufficiency (Shi et al. 2024), under the name `baselines`: the circuit beside others that could be kept."""

from collections.abc import Callable, Sequence

from circuitkit.analyses.analysis import Variant
from circuitkit.analyses.controls import NO_GAIN
from circuitkit.audit import contest, intervals
from circuitkit.audit.contest import SECOND_LOOK, TIED, Contest
from circuitkit.audit.outcomes import NOT_APPLICABLE, PASSED, Estimate, Finding
from circuitkit.audit.subject import Audited, AuditTest, Cost, Rounds, together
from circuitkit.audit.values import Values
from circuitkit.circuits.circuit import Circuit
from circuitkit.circuits.claims import AnyClaim, NodeClaim
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.shape import node_of

PERCENTS = (5, 25, 50, 75)  # of the model, for references that are larger than the circuit


def _run(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    claim = subject.claim
    if not 0 < len(claim.parts) < len(claim.possible):
        what = "all of the model" if claim.parts else "nothing"
        return [Finding(None, NOT_APPLICABLE, f"It claims {what}, so it has no rivals of its size.", 0.0)]
    rivals = (_of_its_size, _heaviest, _half_kept, _larger)
    by_rival = yield from together([against(subject, own) for against in rivals])
    return [finding for findings in by_rival for finding in findings]


def _of_its_size(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    claim = subject.claim

    def draw(number: int) -> Variant:
        return Variant("baselines", f"random-{number}", claim.keeping(claim.drawn(subject.rng(number))))

    found = yield from contest.contest(own, draw, nearer=True, most=contest.most_draws(subject))
    [floor] = yield [Variant("baselines reference", "nothing claimed", claim.floor)]
    note = _account(found, "random circuits of its size")
    if found.mean_faithfulness < (least := floor.faithfulness().value) + NO_GAIN:
        what = "its background alone" if claim.n_background else "the empty circuit"
        note += f" They do no better than {what} ({least:z.2f}), so beating them shows little."
    return [found.finding(None, note, _lead(found))]


def _half_kept(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    """These keep half of it, its first layer first: without that, little of the prompt gets through."""
    claim = subject.claim

    def reference(number: int) -> Circuit:
        rng = subject.rng(f"half {number}")
        shuffled = rng.sample(claim.parts, len(claim.parts))
        kept = sorted(shuffled, key=claim.is_in_first_layer, reverse=True)[: len(shuffled) // 2]
        return claim.keeping(claim.drawn(rng, kept, apart=True))

    return [(yield from _further(subject, own, "half kept", "that keep half of it", reference))]


def _larger(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    """Set the circuit against ever larger random ones, up to the first size that it does not beat."""
    claim, findings = subject.claim, []
    for percent, size in _larger_sizes(claim).items():

        def reference(number: int, size: int = size) -> Circuit:
            return claim.keeping(claim.drawn_of_size(subject.rng(f"{size} parts {number}"), size))

        name, what = f"{percent}% of the model", f"of {size:,} {claim.circuit.kind}"
        findings.append((yield from _further(subject, own, name, what, reference)))
        if findings[-1].decision != PASSED:
            break
    return findings


def _larger_sizes(claim: AnyClaim) -> dict[int, int]:
    sizes = {percent: len(claim.possible) * percent // 100 for percent in PERCENTS}
    return {percent: size for percent, size in sizes.items() if size > len(claim.parts)}


def _further(
    subject: Audited, own: Values, name: str, what: str, reference: Callable[[int], Circuit]
) -> Rounds[Finding]:
    """Hold a further contest, with fewer draws, on fewer examples."""

    def draw(number: int) -> Variant:
        circuit = reference(number)
        return Variant(
            "baselines reference", f"{name} {number}", circuit, n_examples=subject.n_search_examples
        )

    found = yield from contest.contest(own, draw, nearer=True, most=contest.most_draws(subject, SECOND_LOOK))
    rivals = f"random circuits {what}, on up to {min(subject.n_search_examples, subject.n_examples)} examples"
    return found.finding(name, _account(found, rivals), _lead(found))


def _account(found: Contest, rivals: str) -> str:
    return (
        f"The circuit is nearer the model than {found.n_wins} of {len(found.references)} {rivals}. It has "
        "F = "
        f"{found.own.faithfulness().value:z.2f}, and they have {found.mean_faithfulness:z.2f} on average."
    )


def _lead(found: Contest) -> Estimate:
    """If the references stopped early, the two scores are not paired."""
    own, reference = found.own, found.mean_reference
    if len(reference.rows) == len(own.rows):
        return own.gain_over(reference.circuit)
    return intervals.difference(own.faithfulness(), reference.faithfulness())


def _heaviest(subject: Audited, own: Values) -> Rounds[list[Finding]]:
    if subject.circuit.is_fine:
        return [Finding("weight norms", NOT_APPLICABLE, "Weight norms rank only whole nodes and edges.")]
    if not subject.norms:
        return [Finding("weight norms", NOT_APPLICABLE, "The weights could not be read; see `failures`.")]
    [heavy] = yield [Variant("baselines", "weight norms", _of_largest_weights(subject))]
    lead = own.gain_over(heavy.circuit)
    note = (
        f"It has F = {own.faithfulness().value:z.2f}, against {heavy.faithfulness().value:z.2f} for the "
        "circuit of largest weight norms."
    )
    return [Finding("weight norms", lead.above(TIED), note, lead)]


def _of_largest_weights(subject: Audited) -> Circuit:
    """Choose as many heads and MLPs, kept everywhere; or as many edges, by the product of their ends'
    norms.
    """
    claim, shape = subject.claim, subject.claim.shape
    norms: Sequence[float] = [max(subject.norms), *subject.norms, max(subject.norms)]  # by node
    if not isinstance(claim, NodeClaim):
        scores = {
            shape.edge_name(s, reader): norms[s] * norms[node_of(reader)] for s, reader in shape.all_edges()
        }
        graph = Graph(scores=scores, shape=shape, background=subject.graph.background)
        return graph.greedy(len(claim.parts)).fit(shape, 0)
    ranked, chosen = sorted(claim.possible, key=lambda part: -norms[part.node]), []
    for heads in (True, False):
        count = sum(shape.is_head(node) == heads for node in claim.places)
        chosen += [part for part in ranked if shape.is_head(part.node) == heads][:count]
    return claim.keeping(chosen)


def _costs(subject: Audited) -> list[Cost]:
    further = contest.cost(subject, SECOND_LOOK, subject.n_search_examples)
    sweep = further._replace(fewest=0, most=further.most * len(_larger_sizes(subject.claim)))
    return [Cost(2, 2), contest.cost(subject), further, sweep]


BASELINES = AuditTest(
    "baselines",
    6,
    "Does it beat random circuits?",
    "beats random circuits",
    "its lead in F",
    _run,
    _costs,
    needs=("norms",),
)
