"""circuit-tracer's transcoders as dictionaries. Only the first sight of a layer's files imports torch."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import yaml

from circuitkit.circuits.units import Dictionary
from circuitkit.errors import InputError
from circuitkit.files import MB, digest, write_text
from circuitkit.memo import file_stamp, remembered
from circuitkit.models.dictionary_sites import Facts, site_of
from circuitkit.models.transcoder_files import (
    CONFIG,
    CROSS_LAYER,
    PER_LAYER,
    Config,
    config_of,
    files_of,
    usual_names,
)

if TYPE_CHECKING:
    import torch

    from circuitkit.engine.units.coders import Autoencoder
    from circuitkit.models.transcoder_weights import LayerWeights, Stored

ENCODERS_HELD = 512 * MB  # in main memory. Those of the other layers are read each time that they are used.
_SKIP = "these transcoders have skip connections, which count as part of each layer's error."


def facts_of(dictionary: Dictionary) -> Facts:
    config, layer = config_of(dictionary), dictionary.layer
    stamps = [file_stamp(file) for file in files_of(dictionary, config, layer)]
    key = ["transcoder", 1, config[1:], layer, stamps]
    return Facts(*remembered(key, lambda: _facts(config, layer, _weights(dictionary, config))))


def _weights(dictionary: Dictionary, config: Config) -> "LayerWeights":
    from circuitkit.models.transcoder_weights import weights_in

    weights = weights_in(files_of(dictionary, config, dictionary.layer), dictionary.layer)
    return weights._replace(threshold=None) if config.activation else weights


def _n_first_tokens(config: Config) -> int:
    """Count the tokens that circuit-tracer leaves out: BOS and, in Gemma 3's chats, the turn's start."""
    name = (config.model or "").casefold()
    return 4 if "gemma-3" in name and name.endswith("-it") else 1


def _facts(config: Config, layer: int, weights: "LayerWeights") -> Facts:
    site = site_of(f"blocks.{layer}.{config.reads}", f"blocks.{layer}.{config.writes}", fold_ln=False)
    used = {name: array for name, array in weights._asdict().items() if array and name != "skip"}
    shapes = {name: tuple(array.mapped().shape) for name, array in used.items()}
    width, d_model = (*shapes["encoder"], 0, 0)[:2]
    n_written = shapes["decoder"][1:2] if config.crosses_layers else ()
    wanted = {
        "encoder": (width, d_model),
        "decoder": (width, *n_written, d_model),
        "decoder_bias": (d_model,),
    }
    for name, shape in shapes.items():
        if shape != wanted.get(name, (width,)) and (name, shape) != ("threshold", ()):
            raise InputError(
                f"`{used[name].key}` has the shape {list(shape)}, which does not fit an encoder of {width:,} "
                f"features and {d_model:,} inputs. Check the files, and `model_kind`."
            )
    first = _n_first_tokens(config)
    tensors = {name: array.hashed() for name, array in used.items()}
    return Facts(
        identity=digest("transcoder", tensors, config.k, site, first),
        width=width,
        site=site.name,
        reads=site.reads,
        writes=site.writes,
        d_in=d_model,
        d_out=d_model,
        model=config.model,
        is_centred=False,
        is_before_norm=site.is_module_output,
        skipped_tokens=False,
        positions=[first, sys.maxsize, 1],
        warnings=[_SKIP] * bool(weights.skip),
        n_written=n_written[0] if n_written else 0,
    )


class _Encoders:
    """A set's encoders on one device: as many as there is room for, and the one that was last used."""

    def __init__(self, device: "torch.device", dtype: "torch.dtype") -> None:
        import torch

        self._device, self._dtype, self._room = device, dtype, ENCODERS_HELD
        if device.type == "cuda":
            self._room = torch.cuda.get_device_properties(device).total_memory // 4
        self._held, self._last = dict[str, torch.Tensor](), dict[str, torch.Tensor]()  # by identity

    def rows(self, identity: str, encoder: "Stored", numbers: "torch.Tensor | None") -> "torch.Tensor":
        if (whole := self._held.get(identity, self._last.get(identity))) is not None:
            return whole if numbers is None else whole[numbers]
        if numbers is not None:
            return encoder.mapped()[numbers.cpu()].to(self._device, self._dtype)
        self._last.clear()
        mapped = encoder.mapped()
        if fits := (n_bytes := mapped.numel() * self._dtype.itemsize) <= self._room:
            self._room -= n_bytes
        whole = (self._held if fits else self._last)[identity] = mapped.to(
            self._device, self._dtype, copy=fits
        )
        return whole


# The layers of a set share one, which is freed with the last of them.
_encoders = WeakValueDictionary[object, _Encoders]()


def load(dictionary: Dictionary, facts: Facts, device: "torch.device", dtype: "torch.dtype") -> "Autoencoder":
    import torch

    from circuitkit.engine.edits import Hook
    from circuitkit.engine.units.coders import Autoencoder, rows_of

    config = config_of(dictionary)
    weights = _weights(dictionary, config)
    encoders = _encoders.setdefault((dictionary.whole_set, device, dtype), _Encoders(device, dtype))
    bias = weights.encoder_bias.mapped().to(device, dtype, copy=True)
    threshold = weights.threshold.mapped().to(device, dtype, copy=True) if weights.threshold else 0 * bias

    def encode(read: "torch.Tensor", numbers: "torch.Tensor | None") -> "torch.Tensor":
        computed = None if config.k else numbers
        values = torch.addmm(
            rows_of(bias, computed), read, encoders.rows(facts.identity, weights.encoder, computed).T
        )
        if not config.k:
            return values * (values > rows_of(threshold.expand_as(bias), computed))
        top = values.topk(min(config.k, len(bias)))
        return rows_of(torch.zeros_like(values).scatter(1, top.indices, top.values).T, numbers).T

    def directions(numbers: "torch.Tensor | None") -> "torch.Tensor":
        rows = rows_of(weights.decoder.mapped(), None if numbers is None else numbers.cpu())
        return rows.flatten(1).to(device, dtype)

    return Autoencoder(
        encode,
        directions,
        weights.decoder_bias.mapped().to(device, dtype, copy=True),
        Hook[facts.reads],
        Hook[facts.writes],
        is_centred=False,
        is_before_norm=facts.is_before_norm,
        is_elementwise=not config.k,
        positions=range(*facts.positions or ()),
        is_after_layer_norm=True,
    )


def save(dictionary: Dictionary, folder: Path) -> None:
    """Write its layer into a set of the usual form, with nothing but what decides its values."""
    from safetensors.torch import save_file

    config, layer = config_of(dictionary), dictionary.layer
    keys = {
        "model_kind": CROSS_LAYER if config.crosses_layers else PER_LAYER,
        "feature_input_hook": config.reads,
        "feature_output_hook": config.writes,
        "model_name": config.model and Path(config.model).name,
        "activation": config.activation,
        "k": config.k,
    }
    write_text(folder / CONFIG, yaml.safe_dump({key: value for key, value in keys.items() if value}))
    if config.crosses_layers:
        names = [f"{name}_{layer}" for name in ("W_enc", "b_enc", "W_dec", "b_dec", "threshold", "W_skip")]
    else:
        names = ["W_enc", "b_enc", "W_dec", "b_dec", "activation_function.threshold", "W_skip"]
    weights = zip(names, _weights(dictionary, config), strict=True)
    arrays = {name: array.mapped().contiguous() for name, array in weights if array}
    first, *of_decoder = usual_names(config, layer)
    for name in of_decoder:
        save_file({names[2]: arrays.pop(names[2])}, folder / name)
    save_file(arrays, folder / first)
