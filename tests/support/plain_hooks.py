"""The definitions for mixtures and hybrids, by plain hooks on transformers' own modules.

It shares no code with the engine, and runs the whole model on one prompt for every value that it needs. Each
output is a [position, d_model] tensor, as the last norm would read it.
"""

import math
from contextlib import ExitStack

import torch

from tests.support.twin import first, marks, prune


class PlainHooks:
    def __init__(self, model):
        self.model, self.layers, self.kind = model, model.model.layers, model.config.model_type
        self.factors = [float(getattr(layer, "layer_scalar", 1)) for layer in self.layers]
        self.multiplier = getattr(model.config, "residual_multiplier", 1)

    def value_at(self, tokens, layer, stream, module, hooks=(), before=False):
        """What a module gives, or is given, when this layer reads this stream."""
        seen, own = [], stream[None] / math.prod(self.factors[layer:])
        with ExitStack() as stack:
            stack.enter_context(self.layers[layer].register_forward_pre_hook(lambda _, x: (own, *x[1:])))
            for other, hook in hooks:
                stack.enter_context(other.register_forward_hook(hook))
            stack.enter_context(
                module.register_forward_hook(lambda _, x, y: seen.append(x[0] if before else y))
            )
            self.model(torch.tensor([tokens]), use_cache=False)
        return seen[0]

    def parts(self, layer):
        """The mixer, its output projection, its separate projections, and the number of its heads."""
        mixer = first(self.layers[layer], "self_attn", "linear_attn", "mixer")
        out = first(mixer, "o_proj", "out_proj")
        separate = [first(mixer, f"{part}_proj") for part in "qkv"]
        return mixer, out, separate if all(separate) else first(mixer, "qkv_proj"), 4 * bool(out)

    def z(self, tokens, layer, name, read):
        mixer, out, projections, _ = self.parts(layer)
        if not projections:
            return self.value_at(tokens, layer, read(name), out, before=True)[0]
        streams = [read(f"{name}<{part}>") for part in "qkv"]
        if isinstance(projections, list):
            values = [self.value_at(tokens, layer, *pair) for pair in zip(streams, projections, strict=True)]
        else:
            q, k, v = (self.value_at(tokens, layer, stream, projections) for stream in streams)
            ends = 4 * mixer.head_dim, 6 * mixer.head_dim
            values = [torch.cat([q[..., : ends[0]], k[..., ends[0] : ends[1]], v[..., ends[1] :]], -1)]
            projections = [projections]
        hooks = [(module, lambda *_, x=x: x) for module, x in zip(projections, values, strict=True)]
        return self.value_at(tokens, layer, streams[0], out, hooks, before=True)[0]

    def mlp(self, tokens, layer, stream, output):
        """All that the layer adds when its heads are silent. Each expert's output goes through `output`."""
        block, out = self.layers[layer], self.parts(layer)[1]
        hooks = [(out, lambda _, x, y: 0 * y)] if out else []
        owner = block if hasattr(block, "experts") else first(block, "mlp", "mixer")

        def each_expert(module, given, _):
            states, chosen, weights = given
            numbers = range(module.num_experts)
            return sum(
                output(f"m{layer}.e{n}", module.forward(states, chosen, weights * (chosen == n)))
                for n in numbers
            )

        def shared(_, given, live):
            gate = first(owner, "shared_expert_gate")
            gate = gate(given[0]).sigmoid() if gate else 1
            return output(f"m{layer}.shared", (gate * live).flatten(0, -2)).view_as(live) / gate

        if hasattr(owner, "experts"):
            hooks.append((owner.experts, each_expert))
            if module := first(owner, "shared_expert", "shared_experts", "mlp"):
                hooks.append((module, shared))
        return (
            self.value_at(tokens, layer, stream, block, hooks)[0] * math.prod(self.factors[layer + 1 :])
            - stream
        )

    def run(self, tokens, output=lambda name, live: live, kept=None, replaced=None):
        """The last logits, and every output. The arguments are as in `Twin.run`."""
        scale = math.prod(self.factors) * getattr(self.model.config, "embedding_multiplier", 1)
        sources, inner, fixed = (
            {"input": scale * self.model.get_input_embeddings()(torch.tensor(tokens))},
            {},
            0,
        )

        def read(reader):
            parts = (
                replaced[s] + kept(s, reader) * (x - replaced[s]) if kept else x for s, x in sources.items()
            )
            return fixed + sum(parts)

        def noted(name, live):
            inner[name] = output(name, live)
            return inner[name]

        for layer, block in enumerate(self.layers):
            _, out, _, n_heads = self.parts(layer)
            heads, scale = {}, self.multiplier * math.prod(self.factors[layer:])
            for head in range(n_heads):
                z = self.z(tokens, layer, name := f"a{layer}.h{head}", read).chunk(n_heads, -1)[head]
                heads[name] = z @ out.weight.T.chunk(n_heads)[head]
            if self.kind in ("gemma4_text", "olmo3"):
                total = sum(noted(f"raw {name}", x) for name, x in heads.items())
                divisor = (total.square().mean(-1, keepdim=True) + self.model.config.rms_norm_eps).sqrt()
                heads = {
                    name: x / divisor * block.post_attention_layernorm.weight for name, x in heads.items()
                }
            sources |= {name: output(name, x * scale) for name, x in heads.items()}
            fixed = fixed + (out.bias if out and out.bias is not None else 0)
            if hasattr(block, "mlp") or not n_heads:
                sources[f"m{layer}"] = output(f"m{layer}", self.mlp(tokens, layer, read(f"m{layer}"), noted))
        with first(self.model.model, "norm", "norm_f").register_forward_pre_hook(
            lambda *_: read("logits")[None]
        ):
            return self.model(torch.tensor([tokens]), use_cache=False).logits[0, -1], sources | inner

    def replacements(self, example, examples, intervention):
        if intervention in ("patching", "noising"):
            return self.run(example.corrupt)[1]
        if not hasattr(self, "clean_runs"):
            self.clean_runs = [self.run(other.clean)[1] for other in examples]
        means = {
            name: torch.cat([run[name] for run in self.clean_runs]).mean(0) for name in self.clean_runs[0]
        }
        return {
            name: (intervention == "mean") * x.expand(len(example.clean), -1) for name, x in means.items()
        }

    def logit_diff(self, example, replaced, nodes=None, edges=None, is_splice=False):
        edges = edges if is_splice or edges is None else prune(edges)
        names = nodes if edges is None else {edge.split("->")[0] for edge in edges}
        listed, of_edges = marks(names, example), marks(edges or (), example)
        split = {name.partition(".")[0] for name in names if ".e" in name or ".shared" in name}

        def output(name, live):
            mlp = name.partition(".")[0]
            if name in split or (name.startswith("m") and name != mlp and mlp not in split):
                return live
            gate = listed(name.removeprefix("raw ")).to(live.dtype)
            return torch.lerp(replaced[name], live, 1 - gate if is_splice else gate)

        kept = None if edges is None else lambda *ends: of_edges("->".join(ends)).float()
        logits = self.run(example.clean, output, kept, replaced)[0]
        return float(logits[example.correct[0]] - logits[example.incorrect[0]])
