"""Every kind of work that the engine does, on one model, for comparing devices and back ends."""

import random
from dataclasses import replace
from functools import partial

import torch

from circuitkit.circuits.catalog import Catalog
from circuitkit.circuits.derived import without
from circuitkit.circuits.graph import Graph
from circuitkit.circuits.positions import Position
from circuitkit.circuits.shape import members
from circuitkit.circuits.sites import Site
from circuitkit.circuits.units import Dictionary, UnitSpace
from circuitkit.engine.baselines import predict
from circuitkit.engine.edits import Hook
from circuitkit.engine.heads import observe, weight_norms
from circuitkit.engine.logits import circuit_logits
from circuitkit.engine.means import Means, MeanSums, compute_means
from circuitkit.engine.replacement import Replacer
from circuitkit.engine.session import Session
from circuitkit.engine.units.coders import Autoencoder, rows_of
from circuitkit.engine.units.observation import observe_units
from circuitkit.engine.warm import BatchCache
from circuitkit.interventions import USUAL
from circuitkit.metrics import functions
from circuitkit.prompts.pairing import counterparts
from circuitkit.training import MaskObjective
from circuitkit.training.constants import train_constants
from circuitkit.training.masks import new_mask
from tests.support.circuits import random_graph


def small_dictionary(dictionary, device, dtype):
    """It needs no sae-lens, so that this also runs on a machine that has only torch."""
    matrix = torch.randn(9, 24, generator=torch.manual_seed(0)).to(device, dtype) / 4

    def encode(x, numbers):
        return (x @ (matrix if numbers is None else matrix[numbers]).T).relu()

    return Autoencoder(
        encode, partial(rows_of, matrix), matrix[0], Hook.STREAM, Hook.STREAM, True, False, True, range(1, 99)
    )


def fine_and_trained(session, examples, rng):
    session, shape, found = replace(session, load=small_dictionary), session.model.shape, []
    names = ["r1.f2", "r1.f4@s..end", "r1.error@end", *["m0.n3", "m2.n1@end"] * shape.mlps]
    sites = {"r1": Dictionary("x", width=9, skipped_tokens=(999,))}
    units = Graph(names, background=["a*"], dictionaries=sites, d_mlp=session.model.sizes.d_mlp).fit(
        shape, 24
    )
    circuits = [units, random_graph(shape, "placed edges", rng, 0.4).fit(shape, 24)]
    splitter, means = (
        session.splitter(circuits, examples),
        compute_means(session.model, examples, session.budget),
    )
    for name in (*USUAL, "noising"):
        found.append(session.score(examples, circuits, Replacer(name, means), splitter=splitter))
    facts, fits = observe_units(
        session.splitter([units]), examples, [unit for unit, _ in units.units][:1], session.budget
    )
    found += [[fit.explained for fit in fits.values()], [len(own.peaks) for own in facts.values()]]
    for catalog in (
        Catalog(shape, "edge", (), ("end",)),
        Catalog(shape, "feature", units.units.space.dictionary_sites),
    ):
        found.append(session.attributions(examples, [1], catalog, by_relevance=True))
        aim = MaskObjective(catalog, "kl", 2, 0, ["*"] if catalog.sites else [])
        (mask := new_mask(session, examples, Replacer("optimal"), aim, False)).warm_start()
        mask.resume(mask.saved())
        mask.step()
        mask.step()
        found.append([point.loss for point in mask.curve])
    for circuit, trained in zip(
        circuits,
        train_constants(session.model, session.load, examples, circuits, 0, session.budget),
        strict=True,
    ):
        found.append(session.score(examples, [circuit], Replacer("optimal", trained)))
    return found


def everything(weights, examples, seed=0):
    rng, found = random.Random(seed), []
    circuits = [
        random_graph(weights.shape, kind, rng).fit(weights.shape, 24)
        for kind in ("nodes", "edges", "positions")
    ]
    whole = [replace(e, correct=(*e.correct, 3, 4), whole=True) for e in examples]
    for metric, some in [
        *((name, examples) for name in ("kl", "accuracy", "prob_diff")),
        ("answer_logprob_diff", whole),
        ("logit_diff", examples),
    ]:
        session = Session(weights, getattr(functions, metric), budget=10**8)
        found += [
            session.score(some, circuits),
            [row.y_clean for row in predict(session.model, some, session.metric, session.budget)],
        ]
    (sums := MeanSums(session.model, examples)).add(examples, session.budget)
    means = sums.means()
    for name in USUAL:
        replacer = Replacer(
            name, Means.stored(means.table.cpu().numpy(), means.groups, session.model.device), True
        )
        found.append(session.score(examples, [*circuits, *circuits], replacer))
    sites = [Site.of_node(weights.shape, 2, Position("s")), Site.of_stream(weights.shape, 1, Position("s"))]
    for some in (circuits, circuits[:2], sites):
        found.append(session.score(examples, some, Replacer("denoising")))
    mlps = [name for name in weights.shape.node_names if name.startswith("m")]
    placed = [Graph([*mlps, f"a1.h{n}@s", "a2.h0@end"]).fit(weights.shape, 24) for n in range(4)]
    found.append(session.score(examples, placed))
    donating = [replace(example, donors=(example.corrupt, example.clean)) for example in examples]
    found.append(session.score(donating, circuits, Replacer("resample")))
    for by_node in observe(session.model, examples, [1, 2], [Position("s"), Position("end")], True):
        found += by_node.values()
    for parent in circuits[:2]:
        found.append(
            session.score(
                examples, [parent, *(without(parent, n) for n in members(parent.nodes))], parent=parent
            )
        )
    warm = BatchCache(10**8)
    found += [session.score(examples, [circuit], warm=warm) for circuit in circuits]
    found += fine_and_trained(session, examples, rng)
    if weights.shape.mlps:
        neurons = Catalog(weights.shape, "neuron", UnitSpace(weights.shape, weights.sizes.d_mlp).mlp_sites)
        found += [
            session.attributions(examples, [1], neurons, by_relevance) for by_relevance in (False, True)
        ]
    unequal = [
        replace(e, corrupt=(*e.corrupt, 5), counterparts=counterparts(e.clean, (*e.corrupt, 5)))
        for e in examples
    ]
    found += [session.score(unequal, circuits, Replacer(name)) for name in ("patching", "denoising")]
    found.append(circuit_logits(weights, examples, circuits[2], Replacer("zero"), session.splitter([])).cpu())
    return [
        torch.as_tensor(x)
        for x in (
            *found,
            session.attributions(examples, [0.5, 1], Catalog(weights.shape, "edge")),
            weight_norms(session.model),
        )
    ]
