"""Knockouts, noising and steering by plain hooks, on one whole text at a time and with no cache.

It shares no code with the engine. A part's position is `end`, an index that leaves BOS out, or none.
"""

import re
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

import torch

from tests.support.twin import first


class PlainChanges:
    def __init__(self, model, directions=None):
        self.model, self.layers = model, first(model.base_model, "h", "layers")
        self.directions = None if directions is None else torch.as_tensor(directions).to(model.dtype)

    def hooks(self, change):
        """`change(site, value)` is given each site's [position, width], and returns what flows on."""

        def before(site, _, given):
            return (change(site, given[0][0])[None], *given[1:])

        def after(site, _, given, out):
            is_tuple = isinstance(out, tuple)
            changed = change(site, (out[0] if is_tuple else out)[0])[None]
            return (changed, *out[1:]) if is_tuple else changed

        def experts(number, module, given, _):
            states, chosen, weights = given
            each = (
                module.forward(states, chosen, weights * (chosen == n)) for n in range(module.num_experts)
            )
            return sum(change(f"m{number}.e{n}", out) for n, out in enumerate(each))

        for number, layer in enumerate(self.layers):
            out = first(first(layer, "attn", "self_attn", "linear_attn"), "c_proj", "o_proj", "out_proj")
            yield out.register_forward_pre_hook(partial(before, f"a{number}"))
            if down := first(layer.mlp, "c_proj", "down_proj"):
                yield down.register_forward_pre_hook(partial(before, f"n{number}"))
            else:
                yield layer.mlp.experts.register_forward_hook(partial(experts, number))
            yield layer.mlp.register_forward_hook(partial(after, f"m{number}"))
            yield layer.register_forward_hook(partial(after, f"r{number}"))

    @torch.no_grad()
    def run(self, tokens, change=lambda site, value: value):
        """The logits, and each site's value."""
        seen = {}

        def noted(site, value):
            seen[site] = change(site, value)
            return seen[site]

        with ExitStack() as stack:
            for hook in self.hooks(noted):
                stack.enter_context(hook)
            return self.model(torch.tensor([tokens]), use_cache=False).logits[0], seen

    def means(self, prompts):
        runs = [self.run(tokens)[1] for tokens in prompts]
        return {site: torch.cat([run[site] for run in runs]).mean(0) for site in runs[0]}

    def parts(self, names, n_prompt, n_tokens):
        """For each site, its listed parts: their letter, their number and where they are."""
        by_site = defaultdict(list)
        for name in names:
            site, layer, letter, number, at = re.fullmatch(
                r"(.)(\d+|\*)(?:\.(.)(\d+))?(?:@(.*))?", name
            ).groups()
            index = torch.arange(n_tokens)
            marks = index >= n_prompt - 1 if at == "end" else index == int(at) + 1 if at else index >= 0
            for n in range(len(self.layers)) if layer == "*" else [layer]:
                key = (
                    f"m{n}.e{number}"
                    if letter == "e"
                    else f"n{n}"
                    if site == "m" and letter
                    else f"{site}{n}"
                )
                by_site[key].append((letter, int(number or 0), marks))
        return by_site

    def logits(self, tokens, n_prompt, names, strength=None, other=None):
        """`other` has each site's replacement, or under steering its mean. None is zeros."""
        parts, n_heads = self.parts(names, n_prompt, len(tokens)), self.model.config.num_attention_heads

        def change(site, value):
            target = (0 * value if other is None else other[site]).expand_as(value)
            value, spans = value.clone(), defaultdict(list)
            for letter, number, marks in parts[site]:
                width = value.shape[1] // n_heads
                own = {"h": slice(number * width, (number + 1) * width), "n": slice(number, number + 1)}
                own = own.get(letter, slice(None))
                if letter == "d" and strength is None:
                    for index in marks.nonzero()[:, 0].tolist():
                        spans[index].append(number)
                elif letter == "d":
                    value[marks] += strength * self.directions[number]
                elif strength is None:
                    value[marks, own] = target[marks, own]
                else:
                    value[marks, own] += strength * (1 if letter == "n" else target[marks, own])
            for index, numbers in spans.items():
                basis = torch.linalg.qr(self.directions[numbers].T).Q
                value[index] += (target[index] - value[index]) @ basis @ basis.T
            return value

        return self.run(tokens, change)[0]

    def under(self, intervention, names, clean, corrupt, new=(), means=None):
        """The logits at every token of the prompt and of the `new` tokens after it."""
        strength = float(intervention.split()[1]) if intervention.startswith("steer") else None
        other = {"knockout-zero": lambda: None, "noising": lambda: self.run((*corrupt, *new))[1]}
        return self.logits(
            (*clean, *new), len(clean), names, strength, other.get(intervention, lambda: means)()
        )

    def generate(self, intervention, names, clean, corrupt, n_new, means=None, stops=()):
        new = []
        for _ in range(n_new):
            if (
                token := int(self.under(intervention, names, clean, corrupt, new, means)[-1].argmax())
            ) in stops:
                break
            new.append(token)
        return new

    def loss(self, intervention, names, tokens, means=None):
        logits = self.under(intervention, names, tokens, tokens, means=means)
        return float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])))
