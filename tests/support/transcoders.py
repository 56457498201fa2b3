"""Random transcoders in circuit-tracer's form, graphs over them, and the contract's rule by plain hooks."""

import torch
import yaml
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

WIDTH = 12


class Transcoders:
    """They are for a tiny GPT-2. Each decoder is [feature, layers written to, d_model]."""

    def __init__(self, model_folder, crosses, reads="hook_resid_mid", k=None, seed=0):
        self.model = AutoModelForCausalLM.from_pretrained(model_folder).requires_grad_(False)
        self.tokenizer, self.crosses, self.reads, self.k = (
            AutoTokenizer.from_pretrained(model_folder),
            crosses,
            reads,
            k,
        )
        self.n_layers, d_model = self.model.config.n_layer, self.model.config.n_embd
        torch.manual_seed(seed)
        self.layers = [
            {
                "W_enc": torch.randn(WIDTH, d_model) / d_model**0.5,
                "b_enc": torch.tensor([*[0.2] * (WIDTH - 3), *[-1e3] * 3]),  # the last three never fire
                "W_dec": 0.3 * torch.randn(WIDTH, self.n_layers - layer if crosses else 1, d_model),
                "b_dec": 0.1 * torch.randn(d_model),
                "threshold": 0.3 * torch.rand(WIDTH),
            }
            for layer in range(self.n_layers)
        ]

    def save(self, folder, **config):
        folder.mkdir(exist_ok=True)
        for n, arrays in enumerate(self.layers):
            if self.crosses:
                save_file({f"W_dec_{n}": arrays["W_dec"]}, folder / f"W_dec_{n}.safetensors")
                others = {f"{key}_{n}": x for key, x in arrays.items() if key != "W_dec"}
                save_file(others, folder / f"W_enc_{n}.safetensors")
            else:
                named = {
                    key.replace("threshold", "activation_function.threshold"): x for key, x in arrays.items()
                }
                save_file(named | {"W_dec": arrays["W_dec"][:, 0]}, folder / f"layer_{n}.safetensors")
        config = {
            "model_kind": "cross_layer_transcoder" if self.crosses else "transcoder_set",
            "feature_input_hook": self.reads,
            "feature_output_hook": "hook_mlp_out",
            **({"activation": "topk", "k": self.k} if self.k else {}),
            **config,
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        return self

    def tokens(self, text):
        return [self.tokenizer.bos_token_id, *self.tokenizer.encode(text)]

    def _encoded(self, layer, read):
        values = read @ self.layers[layer]["W_enc"].T + self.layers[layer]["b_enc"]
        if self.k:
            return values * (values >= values.topk(self.k).values[:, -1:])
        return values * (values > self.layers[layer]["threshold"])

    def _decoded(self, layer, features):
        sources = range(layer + 1) if self.crosses else [layer]
        return self.layers[layer]["b_dec"] + sum(
            features[j] @ self.layers[j]["W_dec"][:, layer - j] for j in sources
        )

    def run(self, text, change=lambda name, layer, live: live):
        """Return the last logits, and the live values by kind and layer. `change` gives what flows on."""
        live, flowing, handles, read = {"features": [], "error": []}, [], [], {}

        def split(module, inputs, output):
            layer = len(flowing)
            live["features"].append(self._encoded(layer, read[self.reads == "hook_resid_mid"]))
            live["error"].append(output[0] - self._decoded(layer, live["features"]))
            flowing.append(change("features", layer, live["features"][layer]))
            mixed = self._decoded(layer, flowing) + change("error", layer, live["error"][layer])
            return torch.cat([output[0, :1], mixed[1:]])[None]  # BOS is left whole

        for block in self.model.transformer.h:
            handles.append(
                block.ln_2.register_forward_hook(lambda _, x, y: read.update({True: x[0][0], False: y[0]}))
            )
            handles.append(block.mlp.register_forward_hook(split))
        logits = self.model(torch.tensor([self.tokens(text)])).logits[0, -1]
        for handle in handles:
            handle.remove()
        return logits, live

    def metric(self, logits, row):
        correct, incorrect = (self.tokenizer.encode(row[key])[0] for key in ("correct", "incorrect"))
        return logits[correct] - logits[incorrect]

    def values(self, rows, nodes, intervention):
        """Return each row's logit difference. The prompts have one length, and every head is live."""
        clean = [self.run(row["clean"])[1] for row in rows]

        def value(row):
            corrupt = self.run(row["corrupt"])[1]

            def change(name, layer, live):
                listed = torch.zeros(len(live), WIDTH if name == "features" else 1, dtype=torch.bool)
                for node in nodes:
                    unit, _, place = node.partition("@")
                    at, (site, ending) = int(place) + 1 if place else slice(None), unit.split(".")
                    if site == f"m{layer}" and (ending == "error") == (name == "error"):
                        listed[at, 0 if name == "error" else int(ending[1:])] = True
                every = torch.stack([run[name][layer] for run in clean])
                if intervention.startswith("steer"):
                    vector = every[:, 1:].mean((0, 1)) if name == "error" else 1
                    return live + float(intervention.split()[1]) * listed * vector
                stand_in = {
                    "patching": corrupt[name][layer],
                    "noising": corrupt[name][layer],
                    "zero": 0 * live,
                    "mean": every[:, 1:].mean((0, 1)),
                    "mean-positional": every.mean(0),
                }[intervention.removeprefix("knockout-")]
                is_kept = ~listed if intervention.startswith(("noising", "knockout")) else listed
                return torch.where(is_kept, live, stand_in)

            return float(self.metric(self.run(row["clean"], change)[0], row))

        return [value(row) for row in rows]

    def graph(self, prompt, nodes, supernodes=(), pinned=(), **metadata):
        """Return the JSON of a graph with these nodes, the most influential first."""
        tokens, listed = self.tokens(prompt), []
        for number, node in enumerate(nodes, 1):
            listed.append(node_of(node) | {"influence": 0.8 * number / len(nodes)})
        for place, token in enumerate(tokens):
            listed.append(
                {"node_id": f"E_{token}_{place}", "feature_type": "embedding", "layer": "E", "ctx_idx": place}
            )
        for text, probability in ((" Amy", 0.1), (" Tom", 0.4)):
            logit = {"node_id": f"4_{text.strip()}", "feature_type": "logit", "token_prob": probability}
            listed.append(logit | {"clerp": f'Output "{text}" (p={probability})', "influence": None})
        texts = [self.tokenizer.decode(token) for token in tokens]
        marks = {
            "pinnedIds": [node_of(node)["node_id"] for node in pinned],
            "supernodes": [
                [name, *(node_of(x)["node_id"] for x in some)] for name, some in dict(supernodes).items()
            ],
        }
        metadata = {
            "scan": "./set",
            "prompt": "".join(texts),
            "prompt_tokens": texts,
            "schema_version": 1,
        } | metadata
        return {"metadata": metadata, "qParams": marks, "nodes": listed, "links": []}


def node_of(name):
    """Write a name such as `m1.f3@2` as circuit-tracer does."""
    unit, place = name.split("@")
    (site, ending), token = unit.split("."), int(place) + 1
    layer = int(site[1:])
    node = {"layer": str(layer), "ctx_idx": token, "clerp": ""}
    if ending == "error":
        return node | {
            "node_id": f"0_{layer}_{token}",
            "feature": -1,
            "feature_type": "mlp reconstruction error",
        }
    number = int(ending[1:])
    pair = (layer + number) * (layer + number + 1) // 2 + number
    kind = {"feature_type": "cross layer transcoder", "activation": 2.2}
    return node | {"node_id": f"{layer}_{number}_{token}", "feature": pair} | kind
