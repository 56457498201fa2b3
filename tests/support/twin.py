"""The engine's slow twin: the definitions, one prompt and one head at a time, on Hugging Face's modules.

It shares no code with the engine. Circuits are sets of names, and every output is a whole
[position, d_model] tensor.
"""

import re

import torch


class Twin:
    def __init__(self, model):
        self.model, self.config, self.body = model, model.config, model.base_model
        self.kind, self.n_heads = self.config.model_type, self.config.num_attention_heads
        self.layers = self.body.h if self.kind == "gpt2" else self.body.layers
        self.gemma = self.kind.startswith("gemma")

    def run(
        self, tokens, output=lambda name, live: live, kept=None, replaced=None, embedded=None, shift=None
    ):
        """The logits [position, vocab], and every source's output.

        `output` may change what a source gives. A reader takes that through the edges for which `kept` is
        true, and `replaced[source]` through the others. `shift` adds to some readers' inputs.
        """
        arguments = self._attention_arguments(tokens)
        if embedded is None:
            embedded = self.model.get_input_embeddings()(torch.tensor(tokens))
        outputs, raw = {"input": embedded}, {}
        fixed = self.body.wpe.weight[: len(tokens)] if self.kind == "gpt2" else 0

        def read(reader):
            parts = (v if kept is None or kept(s, reader) else replaced[s] for s, v in outputs.items())
            return fixed + sum(parts) + (shift or {}).get(reader, 0)

        for number, layer in enumerate(self.layers):
            names = [f"a{number}.h{head}" for head in range(self.n_heads)]
            heads = {
                name: self._head(layer, head, [read(f"{name}<{kind}>") for kind in "qkv"], arguments[number])
                for head, name in enumerate(names)
            }
            if self.gemma:
                raw |= {f"raw {name}": output(f"raw {name}", heads[name]) for name in names}
                total = sum(raw[f"raw {name}"] for name in names)
                scale = (total.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).rsqrt()
                gain = 1 + layer.post_attention_layernorm.weight
                heads = {name: value * scale * gain for name, value in heads.items()}
            before = read(f"m{number}")
            outputs |= {name: output(name, value) for name, value in heads.items()}
            if (bias := self._parts(layer)[2].bias) is not None:
                fixed = fixed + bias
            stream = before if getattr(self.config, "use_parallel_residual", False) else read(f"m{number}")
            outputs[f"m{number}"] = output(f"m{number}", self._mlp(layer, stream))
        norm = getattr(self.body, {"gpt2": "ln_f", "gpt_neox": "final_layer_norm"}.get(self.kind, "norm"))
        logits = self.model.get_output_embeddings()(norm(read("logits")))
        cap = getattr(self.config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits, outputs | raw

    def circuit_logits(self, graph, example, replaced):
        if graph.edges is not None:
            edges = prune(graph.edges)
            places = dict.fromkeys({edge.split("->")[0] for edge in edges}, range(len(example.clean)))
        else:
            edges, places = None, _places(graph.nodes, example)

        def output(name, live):
            at = places.get(name.removeprefix("raw "), ())
            mask = torch.tensor([position in at for position in range(len(example.clean))])
            return torch.where(mask[:, None], live, replaced[name])

        kept = None if edges is None else lambda source, reader: f"{source}->{reader}" in edges
        return self.run(example.clean, output, kept, replaced)[0]

    def replacements(self, examples, intervention, process_weights=True):
        """For each example, what stands in for each source. Means are over its group's clean prompts."""
        if intervention == "patching":
            return [self.run(example.corrupt)[1] for example in examples]
        runs = [self.run(example.clean)[1] for example in examples]
        if intervention == "zero":
            return [self._zeros(e, run, process_weights) for e, run in zip(examples, runs, strict=True)]

        def mean(name, example):
            values = [run[name] for e, run in zip(examples, runs, strict=True) if e.group == example.group]
            if intervention == "mean":
                return torch.cat(values).mean(0).expand(len(example.clean), -1)
            columns = ([v[t] for v in values if len(v) > t] for t in range(len(example.clean)))
            return torch.stack([torch.stack(column).mean(0) for column in columns])

        return [{name: mean(name, example) for name in runs[0]} for example in examples]

    def _zeros(self, example, outputs, process_weights):
        """A head's constant part is what it gives on an input of zero."""
        zero, arguments = torch.zeros_like(outputs["input"]), self._attention_arguments(example.clean)
        zeros = dict.fromkeys(outputs, zero)
        for number, layer in enumerate(self.layers if process_weights else ()):
            for head in range(self.n_heads):
                zeros[f"a{number}.h{head}"] = self._head(layer, head, [zero] * 3, arguments[number])
        return zeros

    def _parts(self, layer):
        """The attention's norm, module and output projection, and the projections of q, k and v."""
        if self.kind == "gpt2":
            return layer.ln_1, layer.attn, layer.attn.c_proj, [layer.attn.c_attn]
        if self.kind == "gpt_neox":
            heads = layer.attention
            return layer.input_layernorm, heads, heads.dense, [heads.query_key_value]
        heads = layer.self_attn
        return layer.input_layernorm, heads, heads.o_proj, [heads.q_proj, heads.k_proj, heads.v_proj]

    def _attention_arguments(self, tokens):
        """The masks and rotary tables that the model gives each layer."""
        seen = []

        def note(module, args, kwargs):
            seen.append({name: value for name, value in kwargs.items() if name != "hidden_states"})

        hooks = [self._parts(x)[1].register_forward_pre_hook(note, with_kwargs=True) for x in self.layers]
        self.body(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return seen

    def _head(self, layer, head, inputs, arguments):
        """Run the whole attention on this head's three inputs, and keep this head's part of the output."""
        norm, attention, out, projections = self._parts(layer)
        normed, seen = [norm(x)[None] for x in inputs], []

        def project(module, args, result):
            if len(projections) == 3:
                return module.forward(normed[projections.index(module)])
            q, k, v = (module.forward(x) for x in normed)
            run = self.config.hidden_size // (1 if self.kind == "gpt2" else self.n_heads)
            kind = torch.arange(result.shape[-1]) // run % 3
            return torch.where(kind == 0, q, torch.where(kind == 1, k, v))

        hooks = [projection.register_forward_hook(project) for projection in projections]
        hooks.append(out.register_forward_pre_hook(lambda module, args: seen.append(args[0][0])))
        attention(normed[0], **arguments)
        for hook in hooks:
            hook.remove()
        matrix = out.weight if self.kind == "gpt2" else out.weight.T
        return seen[0].chunk(self.n_heads, dim=1)[head] @ matrix.chunk(self.n_heads)[head]

    def _mlp(self, layer, stream):
        if self.gemma:
            return layer.post_feedforward_layernorm(layer.mlp(layer.pre_feedforward_layernorm(stream)))
        return layer.mlp((layer.ln_2 if self.kind == "gpt2" else layer.post_attention_layernorm)(stream))


def prune(edges):
    ends = {edge: re.findall(r"(?:^|->)([\w.]+)", edge) for edge in edges}
    whole = {source for source, _ in ends.values()} & {target for _, target in ends.values()}
    kept = {edge for edge, pair in ends.items() if set(pair) <= whole | {"input", "logits"}}
    return kept if kept == set(edges) else prune(kept)


def _places(nodes, example):
    everywhere, places = range(len(example.clean)), {}
    for entry in nodes:
        node, name, offset = re.fullmatch(r"([^@]+)@?([a-z]*)(.*)", entry).groups()
        named = {"end": len(example.clean) - 1 - example.start, "": 0, **example.positions}
        at = [example.start + named[name] + int(offset or 0)] if "@" in entry else everywhere
        places.setdefault(node, set()).update(at)
    return places
