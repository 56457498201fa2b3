"""Edges at positions, neurons and features, against the slow twins, on every family."""

import random
from dataclasses import replace

import numpy
import pytest
import torch

from circuitkit import Graph
from circuitkit.backends.fast import over_mlps
from circuitkit.circuits.background import Background
from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.claims import claim_of
from circuitkit.circuits.units import UnitSpace
from circuitkit.engine.logits import circuit_logits
from circuitkit.engine.means import compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.engine.units.splitter import Splitter
from circuitkit.interventions import USUAL
from circuitkit.metrics.functions import logit_diff
from circuitkit.models.card import d_mlp_of
from circuitkit.models.dictionaries import load
from circuitkit.training.constants import Constants, first_constants
from circuitkit.training.gates import Gates
from circuitkit.training.losses import loss_and_gradients
from tests.engine.test_twin import CLOSE, difference
from tests.support.circuits import POSITIONS, SPLICES, at_places, random_graph
from tests.support.models import CONFIGS, FAMILIES, random_examples, tiny
from tests.support.twin import Twin, marks
from tests.support.units import WIDTH, UnitTwin, described, save_dictionary

PLACES = ("0..s", "s+1..end-1", "end")


@pytest.mark.parametrize("name", FAMILIES)
def test_edges_at_positions(name):
    (model, weights), rng = tiny(name), random.Random(name)
    examples, twin, session = random_examples(3, rng.random()), Twin(model), Session(weights, logit_diff)
    for intervention in ("patching", rng.choice(USUAL[1:]), rng.choice(SPLICES)):
        graph, replacer = (
            random_graph(weights.shape, "placed edges", rng, 0.5),
            Replacer(intervention, compute_means(session.model, examples, session.budget)),
        )
        circuit = graph.fit(weights.shape, 24, as_listed=intervention in SPLICES)
        assert circuit.edge_places
        if intervention in SPLICES:
            expected = [twin.spliced_logits(graph, example, intervention) for example in examples]
        else:
            pairs = zip(examples, twin.replacements(examples, intervention), strict=True)
            expected = [twin.circuit_logits(graph, *pair) for pair in pairs]
        check(session, examples, circuit, replacer, expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_heads_at_a_few_positions_start_from_the_mlps_alone(name, monkeypatch):
    (model, weights), rng, started = tiny(name), random.Random(name), []
    monkeypatch.setattr(over_mlps, "LARGEST_SHARE", 2)
    run = over_mlps.MlpsAlone.run
    monkeypatch.setattr(over_mlps.MlpsAlone, "run", lambda *given: started.append(given) or run(*given))
    examples, twin, session = random_examples(3, rng.random()), Twin(model), Session(weights, logit_diff)
    heads, mlps = ([x for x in weights.shape.names(nodes=True) if x[0] == kind] for kind in "am")
    graphs = [
        Graph([*mlps, *(f"{head}@{rng.choice(POSITIONS)}" for head in rng.sample(heads, n))])
        for n in (1, 2, 3, 7)
    ]
    for intervention in ("patching", rng.choice(USUAL[1:])):
        replacer = Replacer(intervention, compute_means(weights, examples))
        found = session.score(examples, [graph.fit(weights.shape, 24) for graph in graphs], replacer)
        pairs = list(zip(examples, twin.replacements(examples, intervention), strict=True))
        expected = [
            [float(difference(twin.circuit_logits(x, *pair), pair[0])) for pair in pairs] for x in graphs
        ]
        assert found == pytest.approx(numpy.array(expected), abs=1e-4)
    assert len(started) == 2 * weights.shape.mlps


def check(session, examples, circuit, replacer, expected):
    splitter = session.splitter([circuit], examples)
    [values] = session.score(examples, [circuit], replacer, splitter=splitter)
    everywhere = circuit_logits(session.model, examples, circuit, replacer, splitter)
    for value, ours, theirs, example in zip(values, everywhere, expected, examples, strict=True):
        assert value == pytest.approx(float(difference(theirs, example)), abs=1e-4), replacer.name
        torch.testing.assert_close(ours[: len(theirs)], theirs, atol=1e-4, rtol=1e-5)


def dictionaries_for(name, folder):
    """Of every kind of site, and over the families of every architecture. Also the twin that has them."""
    (model, weights), number = tiny(name), FAMILIES.index(name)
    kinds = ["standard", "topk", "jumprelu", "gated"]
    centred = {"model_from_pretrained_kwargs": {"center_writing_weights": weights.final_norm.centre}}
    saes = {
        "a0": save_dictionary(
            folder / "a0", kinds[number % 4], "blocks.0.attn.hook_z", weights.sizes.head_width
        ),
        "r0": save_dictionary(folder / "r0", kinds[(number + 1) % 4], "blocks.1.hook_resid_pre", **centred),
        "a2": save_dictionary(
            folder / "a2", "topk", "blocks.2.hook_attn_out", settings={"rescale_acts_by_decoder_norm": True}
        ),
    }
    if weights.shape.mlps:
        kind = ["transcoder", "jumprelu_transcoder", "topk_transcoder", "skip_transcoder"][number % 4]
        saes["m1"] = save_dictionary(
            folder / "m1", kind, "blocks.1.mlp.hook_in", hook_name_out="blocks.1.hook_mlp_out"
        )
        saes["m2"] = save_dictionary(folder / "m2", kinds[(number + 2) % 4], "blocks.2.hook_mlp_out")
    twin = UnitTwin(model, {f"{site}.f": sae for site, sae in saes.items()})
    return {site: described(folder / site) for site in saes}, twin


@pytest.mark.parametrize("name", FAMILIES)
def test_neurons_and_features(name, tmp_path):
    weights, rng = tiny(name)[1], random.Random(name)
    (dictionaries, twin), examples = dictionaries_for(name, tmp_path), random_examples(4, rng.random())
    session, of_neurons = Session(weights, logit_diff, load=load), ["m0.n", "m2.n"] * weights.shape.mlps
    for intervention in (*USUAL, *SPLICES):
        with_features = not of_neurons or intervention == "patching" or rng.random() < 0.7
        sites = of_neurons + list(twin.saes) * with_features
        units = [f"{site}{n}" for site in sites for n in rng.sample(range(WIDTH), 12)]
        units += [f"{site}.error" for site in dictionaries if with_features and rng.random() < 0.6]
        names = [name for unit in units for name in at_places(unit, rng)]
        if with_features and of_neurons:  # a dictionary keeps all of its MLP
            names, sites = [x for x in names if "m2.n" not in x], [x for x in sites if x != "m2.n"]
        background = ["a*", "m1"][: 1 + weights.shape.mlps]
        graph = Graph(
            names,
            background=background,
            dictionaries=dictionaries if with_features else {},
            d_mlp=weights.sizes.d_mlp,
        )
        circuit = graph.fit(weights.shape, 24, as_listed=intervention in SPLICES)
        pairs = zip(examples, twin.stand_ins(examples, intervention), strict=True)
        expected = [twin.unit_logits(names, sites, example, intervention, own) for example, own in pairs]
        check(
            session,
            examples,
            circuit,
            Replacer(intervention, compute_means(session.model, examples, session.budget)),
            expected,
        )


@pytest.mark.parametrize("name", CONFIGS)
def test_a_card_knows_how_many_neurons_there_are(name):
    assert d_mlp_of(tiny(name)[0].config) == tiny(name)[1].sizes.d_mlp


def catalog_of(weights, level, dictionaries, places=PLACES):
    space = UnitSpace.of(weights.shape, weights.sizes.d_mlp, dictionaries if level == "feature" else {})
    sites = space.sites_of(level)
    return Catalog(weights.shape, level, sites, places), space


@pytest.mark.parametrize("name", FAMILIES)
def test_the_gradients_of_units_gates_and_their_attributions(name, tmp_path):
    weights, examples = tiny(name)[1], [replace(e, group="") for e in random_examples(2)]
    (dictionaries, twin), session = dictionaries_for(name, tmp_path), Session(weights, logit_diff, load=load)
    for level in ["feature", "neuron"][: 1 + weights.shape.mlps]:
        catalog, space = catalog_of(weights, level, dictionaries)
        sites = [site.unit_name(0)[:-1] for site in catalog.sites]

        def plain(gates, intervention, catalog=catalog, sites=sites):
            def gate_on(example):
                at = torch.cat([marks([f"x@{place}"], example)("x") for place in PLACES], dim=1)
                by_part, bos = gates.view(-1, len(PLACES)), 1 - at.sum(1, keepdim=True)
                return lambda unit: bos * 0 if (n := catalog.part(unit)) is None else at @ by_part[n, :, None]

            pairs = zip(examples, twin.stand_ins(examples, intervention), strict=True)
            value = sum(
                difference(twin.gated_logits(e, intervention, x, gate_on(e), sites), e) for e, x in pairs
            )
            return value.item(), torch.autograd.grad(value, gates)[0]

        ones = torch.ones(len(catalog), dtype=torch.float64, requires_grad=True)
        [scores] = session.attributions(examples, [1.0], catalog)
        torch.testing.assert_close(torch.tensor(scores), plain(ones, "patching")[1], atol=1e-4, rtol=1e-4)

        intervention = ["patching", "mean-positional", "zero", "noising"][FAMILIES.index(name) % 4]
        gates = torch.rand(len(catalog), dtype=torch.float64, generator=torch.manual_seed(0)).requires_grad_()
        background = Background.of(
            ["*" if level == "feature" else "a*"], weights.shape, intervention in SPLICES, space
        )
        splitter = Splitter(
            weights, {site: numpy.arange(site.width) for site in catalog.sites}, load, examples
        )
        final_stream, _ = Gates(splitter, catalog, background).wire(numpy.arange(len(catalog)), gates, 8)
        replacer = Replacer(intervention, compute_means(session.model, examples, session.budget))
        value, [gradient] = loss_and_gradients(
            weights, examples, replacer, final_stream, logit_diff, [gates], 0, None
        )
        expected, its_gradient = plain(gates, intervention)
        assert 2 * value == pytest.approx(expected, abs=1e-4)
        torch.testing.assert_close(2 * gradient, its_gradient, atol=1e-4, rtol=1e-4)


def test_integrated_gradients_of_neurons():
    (model, weights), [example] = tiny("llama"), random_examples(1)
    twin, (catalog, _) = UnitTwin(model, {}), catalog_of(weights, "neuron", {}, ())
    clean, corrupt = (twin.split(tokens)[1] for tokens in (example.clean, example.corrupt))
    ends, expected = [twin.embed(torch.tensor(tokens)) for tokens in (example.corrupt, example.clean)], 0
    for point in (0.25, 0.75):
        logits, seen = twin.split(example.clean, embedded=torch.lerp(*ends, point).requires_grad_())
        gradients = torch.autograd.grad(difference(logits, example), [units for units, _ in seen.values()])
        expected += torch.cat(
            [((clean[x][0] - corrupt[x][0]) * g).sum(0) for x, g in zip(seen, gradients, strict=True)]
        )
    [scores] = Session(weights, logit_diff).attributions([example], [0.25, 0.75], catalog)
    torch.testing.assert_close(torch.tensor(scores), expected / 2, **CLOSE)


@pytest.mark.parametrize("level", ["edge", "node"])
@pytest.mark.parametrize("name", ["gpt2", "gptj"])
def test_scores_at_positions_are_the_gradients_of_their_gates_and_add_up(name, level):
    weights, examples = tiny(name)[1], random_examples()
    session, catalog = Session(weights, logit_diff), Catalog(weights.shape, level, places=PLACES)
    [scores], ones = (
        session.attributions(examples, [1.0], catalog),
        torch.ones(len(catalog), dtype=torch.float64),
    )
    wired = Gates(Splitter(weights, {}), catalog, Background(weights.shape))
    final_stream, _ = wired.wire(numpy.arange(len(catalog)), ones.requires_grad_(), 8)
    _, [gradient] = loss_and_gradients(
        weights, examples, Replacer("patching"), final_stream, logit_diff, [ones], 0, None
    )
    torch.testing.assert_close(torch.tensor(scores), len(examples) * gradient)
    whole = session.attributions(examples, [1.0], Catalog(weights.shape, level))
    numpy.testing.assert_allclose(scores.reshape(-1, len(PLACES)).sum(1), whole.sum(0), atol=1e-9)


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_identities_of_units(name, tmp_path):
    weights, examples = tiny(name)[1], [replace(e, group="") for e in random_examples()]
    session, (dictionaries, _) = Session(weights, logit_diff, load=load), dictionaries_for(name, tmp_path)

    def fit(names, **keys):
        return Graph(names, d_mlp=weights.sizes.d_mlp, **keys).fit(weights.shape, 24)

    every = [f"m1.n{n}" for n in range(weights.sizes.d_mlp)]
    some = fit(["r0.f1", "a0.error", "m1.f2", "m0.n3@s"], background=["a*"], dictionaries=dictionaries)
    same = {
        "all of an MLP's neurons": (fit(["a0.h1", "m2", *every]), fit(["a0.h1", "m2", "m1"])),
        "a neuron of a whole MLP": (fit(["a0.h1", "m1.n0", "m1"]), fit(["a0.h1", "m1"])),
        "an MLP at a position": (fit(["m1@end", "m1.n0"]), fit(["m1.n0", *(f"{x}@end" for x in every)])),
    }
    for intervention in USUAL:
        replacer = Replacer(intervention, compute_means(session.model, examples, session.budget))
        for what, pair in same.items():
            first, second = session.score(examples, pair, replacer, splitter=session.splitter(pair, examples))
            assert first == pytest.approx(second), (what, intervention)

    splitter, mean = (
        session.splitter([some], examples),
        Replacer("mean", compute_means(session.model, examples, session.budget)),
    )
    untrained = Constants(first_constants(splitter, examples, None)).replacer
    [expected] = session.score(examples, [some], mean, splitter=splitter)
    assert session.score(examples, [some], untrained)[0] == pytest.approx(expected)
    tight = replace(session, budget=1)
    assert tight.score(examples, [some], mean, splitter=tight.splitter([some], examples))[0] == pytest.approx(
        expected
    )

    claim = claim_of(some, ["a*"])
    noised = Graph(some.placed_names, background=["a*"], dictionaries=dictionaries, d_mlp=weights.sizes.d_mlp)
    [without] = session.score(examples, [claim.model_without(claim.parts)])
    assert session.score(examples, [noised.fit(weights.shape, 24, True)], Replacer("noising"))[
        0
    ] == pytest.approx(without)


@pytest.mark.parametrize("name", ["gpt2", "olmo2"])
def test_a_splice_may_take_every_edge_into_a_node(name):
    (model, weights), examples = tiny(name), random_examples(2)
    graph = Graph(
        edges=["m0->logits@end", *(x for x in weights.shape.names(False) if "->a0" in x or "->m0" in x)]
    )
    expected = [Twin(model).spliced_logits(graph, example, "noising") for example in examples]
    check(
        Session(weights, logit_diff),
        examples,
        graph.fit(weights.shape, 24, True),
        Replacer("noising"),
        expected,
    )
