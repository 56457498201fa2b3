"""The engine's slow twin: the definitions, one prompt and one head at a time, on Hugging Face's modules.

It shares no code with the engine. Circuits are sets of names, and every output is a whole
[position, d_model] tensor.
"""

import re

import torch


class Twin:
    holds_divisors = False  # of the norm after attention, for RelP

    def __init__(self, model):
        self.model, self.native = model, hasattr(model, "cfg")
        self.config = model.cfg if self.native else model.config
        self.body = model if self.native else getattr(model.base_model, "decoder", model.base_model)
        self.kind = "native" if self.native else self.config.model_type
        self.n_heads = self.config.n_heads if self.native else self.config.num_attention_heads
        self.layers = first(self.body, "h", "layers")
        self.embed = model.tok_embed if self.native else model.get_input_embeddings()
        self.post_norms = self.kind in ("gemma2", "gemma3_text", "olmo2")
        self.parallel = self.kind == "gptj" or getattr(self.config, "use_parallel_residual", False)

    def run(
        self, tokens, output=lambda name, live: live, kept=None, replaced=None, embedded=None, shift=None
    ):
        """The logits [position, vocab], and every source's output.

        `output` may change what a source gives. A reader takes that as far as an edge is `kept`, from 0
        to 1, and `replaced[source]` for the rest. `shift` adds to some readers' inputs.
        """
        arguments = self._attention_arguments(tokens)
        if embedded is None:
            embedded = self.embed(torch.tensor(tokens))
        outputs, raw = {"input": embedded}, {}
        table = first(self.body, "wpe", "embed_positions", "pos")
        fixed = 0 if table is None else table.weight[getattr(table, "offset", 0) :][: len(tokens)]

        def read(reader):
            parts = (
                replaced[s] + kept(s, reader) * (v - replaced[s]) if kept else v for s, v in outputs.items()
            )
            return fixed + sum(parts) + (shift or {}).get(reader, 0)

        for number, layer in enumerate(self.layers):
            names = [f"a{number}.h{head}" for head in range(self.n_heads)]
            heads = {
                name: self._head(layer, head, [read(f"{name}<{kind}>") for kind in "qkv"], arguments[number])
                for head, name in enumerate(names)
            }
            if self.post_norms:
                raw |= {f"raw {name}": output(f"raw {name}", heads[name]) for name in names}
                total = sum(raw[f"raw {name}"] for name in names)
                total = total.detach() if self.holds_divisors else total
                scale = (total.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).rsqrt()
                gain = (self.kind != "olmo2") + layer.post_attention_layernorm.weight
                heads = {name: value * scale * gain for name, value in heads.items()}
            before = read(f"m{number}")
            outputs |= {name: output(name, value) for name, value in heads.items()}
            if (bias := self._parts(layer)[2].bias) is not None:
                fixed = fixed + bias
            if not getattr(self.config, "attn_only", False):
                stream = before if self.parallel else read(f"m{number}")
                outputs[f"m{number}"] = output(f"m{number}", self._mlp(layer, stream))
        norm = first(self.body, "ln_f", "final_layer_norm", "norm", "ln_out")
        logits = first(self.model, "lm_head", "head")(norm(read("logits")))
        cap = first(self.config, "final_logit_softcapping") or max(
            getattr(self.config, "output_logits_soft_cap", 0), 0
        )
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

        listed = marks(edges or (), example)
        kept = None if edges is None else lambda *ends: listed("->".join(ends))
        return self.run(example.clean, output, kept, replaced)[0]

    def spliced_logits(self, graph, example, intervention):
        """With the listed nodes or edges taken from the pair's other run."""
        own, other = (example.clean, example.corrupt)[:: -1 if intervention == "denoising" else 1]
        taken, places = self.run(other)[1], _places(graph.nodes or (), example)

        def output(name, live):
            at = places.get(name.removeprefix("raw "), ())
            return torch.where(torch.tensor([n in at for n in range(len(own))])[:, None], taken[name], live)

        embedded = taken["input"] if "input" in places else None
        listed = marks(graph.edges or (), example)
        return self.run(own, output, lambda *ends: 1 - listed("->".join(ends)), taken, embedded)[0]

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
        norm = first(layer, "ln_1", "input_layernorm", "self_attn_layer_norm", "ln1") or (lambda x: x)
        heads = first(layer, "attn", "attention", "self_attn")
        heads = first(heads, "attention") or heads
        fused = first(heads, "c_attn", "query_key_value", "qkv_proj")
        projections = [fused] if fused else [first(heads, f"{kind}_proj", kind) for kind in "qkv"]
        return norm, heads, first(heads, "c_proj", "dense", "o_proj", "out_proj", "o"), projections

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
            if self.kind == "phi3":
                ends = [
                    self.n_heads * attention.head_dim,
                    -self.config.num_key_value_heads * attention.head_dim,
                ]
                return torch.cat([q[..., : ends[0]], k[..., ends[0] : ends[1]], v[..., ends[1] :]], dim=-1)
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
        if self.post_norms:
            before = first(layer, "pre_feedforward_layernorm") or (lambda x: x)
            return layer.post_feedforward_layernorm(layer.mlp(before(stream)))
        normed = first(layer, "ln_2", "ln2", "post_attention_layernorm", "final_layer_norm", "ln_1")(stream)
        return layer.fc2(layer.activation_fn(layer.fc1(normed))) if self.kind == "opt" else layer.mlp(normed)


def first(owner, *names):
    """Families have other names for the same part."""
    return next((part for name in names if (part := getattr(owner, name, None)) is not None), None)


def prune(edges):
    ends = {edge: re.findall(r"(?:^|->)([\w.]+)", edge) for edge in edges}
    whole = {source for source, _ in ends.values()} & {target for _, target in ends.values()}
    kept = {edge for edge, pair in ends.items() if set(pair) <= whole | {"input", "logits"}}
    return kept if kept == set(edges) else prune(kept)


def _places(names, example):
    """By node, unit or edge: the indices that it is kept at."""
    named, places = {"end": len(example.clean) - 1 - example.start, "": 0, **example.positions}, {}

    def index(text):
        name, offset = re.fullmatch(r"([a-z]*)(.*)", text).groups()
        return example.start + named[name] + int(offset or 0)

    for entry in names:
        name, _, text = entry.partition("@")
        ends = [index(end) for end in text.split("..")] if text else [0, len(example.clean) - 1]
        places.setdefault(name, set()).update(range(ends[0], ends[-1] + 1))
    return places


def marks(names, example):
    """From a name to [position, 1]: 1 where it is listed."""
    places, positions = _places(names, example), range(len(example.clean))
    return lambda name: torch.tensor([[n in places.get(name, ())] for n in positions], dtype=torch.float64)
