"""Dictionaries that sae-lens writes, and the slow twin for units: the definitions, on plain hooks."""

import warnings

import torch

from circuitkit.circuits.units import Dictionary
from tests.support.twin import Twin, first, marks

WIDTH = 20


def save_dictionary(folder, kind, hook, d_in=24, width=WIDTH, seed=0, settings=(), **metadata):
    """With random weights. Returns it in float64, as it was before it was saved."""
    from sae_lens.registry import get_sae_class
    from sae_lens.saes.sae import SAEMetadata

    torch.manual_seed(seed)
    (module, config), settings = get_sae_class(kind), dict(settings)
    settings |= {"k": 5} if "topk" in kind else {}
    settings |= {"d_out": d_in, "apply_b_dec_to_input": False} if "transcoder" in kind else {}
    with warnings.catch_warnings(action="ignore"):
        sae = module(config(d_in, width, metadata=SAEMetadata(hook_name=hook, **metadata), **settings))
    for name, parameter in sae.requires_grad_(False).named_parameters():
        parameter.uniform_(0, 0.3) if name == "threshold" else parameter.normal_(std=0.25)
    sae.save_model(folder)
    return sae.double()


def described(folder):
    from circuitkit.models.dictionaries import facts_of

    facts = facts_of(Dictionary(str(folder)))
    return Dictionary(str(folder), identity=facts.identity, width=facts.width)


class UnitTwin(Twin):
    """A site is `m1.n`, for neurons, or one of `saes`, such as `r1.f`. Its units are [position, unit], and a
    dictionary's error follows them.
    """

    def __init__(self, model, saes):
        super().__init__(model)
        self.saes = saes

    def split(self, tokens, change=lambda site, units, error: (units, error), embedded=None):
        """The logits, and each site's units and error as they were before their change."""
        seen, hooks, arguments = {}, [], {}

        def through(site, read, value):
            if (sae := self.saes.get(site)) is None:
                seen[site] = value, torch.zeros(len(value), 1)
                return change(site, *seen[site])[0]
            if (sae.cfg.metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights"):
                read = read - read.mean(-1, keepdim=True)
            units = sae.encode(read)
            seen[site] = units, value - sae.decode(units)
            units, error = change(site, *seen[site])
            return sae.decode(units) + error

        def on_input(module, site):
            def hook(_, given):
                flat = given[0].flatten(0, -2)
                return through(site, flat, flat).view_as(given[0])

            hooks.append(module.register_forward_pre_hook(hook))

        def on_output(module, site, read=lambda value: value):
            def hook(_, given, out):
                value = out[0] if isinstance(out, tuple) else out
                flat = value.flatten(0, -2)
                changed = through(site, read(flat), flat).view_as(value)
                return (changed, *out[1:]) if isinstance(out, tuple) else changed

            hooks.append(module.register_forward_hook(hook))

        for number, layer in enumerate(self.layers):
            mlp, (_, attention, out, _) = first(layer, "mlp") or layer, self._parts(layer)
            if down := first(mlp, "c_proj", "dense_4h_to_h", "down_proj", "fc_out", "fc2", "out"):
                on_input(down, f"m{number}.n")
                up = first(mlp, "c_fc", "dense_h_to_4h", "up_proj", "gate_up_proj", "fc_in", "fc1", "in")
                note = lambda _, given, n=number: arguments.update({n: given[0].flatten(0, -2)})  # noqa: E731
                hooks.append(up.register_forward_pre_hook(note))
            for site, sae in self.saes.items():
                hook = sae.cfg.metadata.hook_name
                if site == f"r{number}.f":
                    on_output(layer, site)
                elif site == f"a{number}.f" and hook.endswith("hook_z"):
                    on_input(out, site)
                elif site == f"a{number}.f":
                    on_output(layer.post_attention_layernorm if self.post_norms else attention, site)
                elif site == f"m{number}.f":
                    last = layer.post_feedforward_layernorm if self.post_norms else first(layer, "mlp", "fc2")
                    is_transcoder = hook.endswith("mlp.hook_in")
                    on_output(
                        last, site, (lambda _, n=number: arguments[n]) if is_transcoder else lambda x: x
                    )
        if embedded is not None:
            hooks.append(self.embed.register_forward_hook(lambda *_: embedded[None]))
        try:
            logits = self.model(torch.tensor([tokens]))
        finally:
            for hook in hooks:
                hook.remove()
        return getattr(logits, "logits", logits)[0], seen

    def stand_ins(self, examples, intervention):
        """For each example, by site: what replaces its units and its error."""
        side = "corrupt" if intervention in ("patching", "noising") else "clean"
        runs = [self.split(getattr(example, side))[1] for example in examples]

        def stand_in(example, own, site, part):
            values = [
                run[site][part] for e, run in zip(examples, runs, strict=True) if e.group == example.group
            ]
            if intervention == "mean":
                return torch.cat(values).mean(0)
            if intervention == "mean-positional":
                columns = ([v[t] for v in values if len(v) > t] for t in range(len(example.clean)))
                return torch.stack([torch.stack(column).mean(0) for column in columns])
            return own[site][part] * (intervention != "zero")

        return [
            {site: [stand_in(example, own, site, part) for part in range(2)] for site in own}
            for example, own in zip(examples, runs, strict=True)
        ]

    def gated_logits(self, example, intervention, stand_ins, gate, sites):
        """`gate` gives how far a unit is listed, by its name. All heads, and the other MLPs, are whole."""

        def change(site, units, error):
            if site not in sites:
                return units, error
            names = [f"{site}{number}" for number in range(units.shape[1])]
            gates = [torch.cat([gate(name) for name in names], dim=1), gate(site[:-1] + "error")]
            gates = [1 - x for x in gates] if intervention in ("denoising", "noising") else gates
            return [
                x + g * (live - x) for live, x, g in zip((units, error), stand_ins[site], gates, strict=True)
            ]

        return self.split(example.corrupt if intervention == "denoising" else example.clean, change)[0]

    def unit_logits(self, names, sites, example, intervention, stand_ins):
        return self.gated_logits(example, intervention, stand_ins, marks(names, example), sites)
