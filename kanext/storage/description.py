"""A model's structure as plain data, and back. Only the classes named here can be built."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from kanext import defences, layers, models
from kanext._torch_compat import get_children, has_forward_hooks
from kanext.layers import mixer
from kanext.layers.curves import Curves
from kanext.models.architectures import ChannelsLast

_TORCH = [
    *[
        "Identity",
        "Flatten",
        "Linear",
        "LayerNorm",
        "GroupNorm",
        "Dropout",
        "Softmax",
        "LogSoftmax",
    ],
    *["ReLU", "LeakyReLU", "PReLU", "ELU", "GELU", "SiLU", "Mish", "Softplus", "Sigmoid", "Tanh"],
    *(
        f"{kind}{axes}d"
        for kind in (
            "Conv",
            "BatchNorm",
            "InstanceNorm",
            "MaxPool",
            "AvgPool",
            "AdaptiveAvgPool",
            "Dropout",
        )
        for axes in (1, 2, 3)
    ),
]
# Built from their arguments, which they keep as attributes.
_LEAVES: dict[str, type[nn.Module]] = {name: getattr(nn, name) for name in _TORCH} | {
    "KANLinear": layers.KANLinear,
    "KANConv1d": layers.KANConv1d,
    "KANConv2d": layers.KANConv2d,
    "KANConv3d": layers.KANConv3d,
    "FastKANLayer": layers.FastKANLayer,
    "FasterKANLayer": layers.FasterKANLayer,
    "Normalize": models.Normalize,
    "ChannelsLast": ChannelsLast,
}
# Put together from their children and these attributes.
_CONTAINERS: dict[str, tuple[type[nn.Module], list[str]]] = {
    "Sequential": (nn.Sequential, []),
    "ModuleList": (nn.ModuleList, []),
    "KAN": (layers.KAN, []),
    "FastKAN": (layers.FastKAN, []),
    "FasterKAN": (layers.FasterKAN, []),
    "KANMixer": (layers.KANMixer, []),
    "MixerBody": (mixer.MixerBody, ["input_shape"]),
    "MixerBlock": (mixer.MixerBlock, []),
    "Classifier": (models.Classifier, []),
    "Smoothed": (defences.Smoothed, ["sigma"]),
}
_FUNCTIONS = {
    name: getattr(F, name) for name in ("silu", "relu", "gelu", "elu", "tanh", "sigmoid")
} | {"torch.tanh": torch.tanh, "torch.relu": torch.relu, "torch.sigmoid": torch.sigmoid}
_NAMES = {kind: name for name, kind in (_LEAVES | _FUNCTIONS).items()}
_NAMES |= {kind: name for name, (kind, _) in _CONTAINERS.items()}
# Constructor arguments that no attribute holds, and that do not change the function.
_UNSTORED_ARGUMENTS = {
    "FasterKANLayer": {
        "exponent",
        "train_grid",  # stored as requires_grad
        "train_inv_denominator",
        "base_activation",
        "spline_weight_init_scale",
    }
}
_STRING_ARGUMENTS = {"approximate", "basis", "padding", "padding_mode"}
# nn.Module's own state, a callable that only draws initial weights, and what the tensors restore.
_UNCOMPARED_ATTRIBUTES = {*vars(nn.Module()), "_compiled_call_impl", "initialise", "is_pruned"}


def describe(module: nn.Module) -> dict[str, Any]:
    name, children = _name(type(module)), {}
    if name in _CONTAINERS:
        keys = _CONTAINERS[name][1]
        children = {key: describe(child) for key, child in get_children(module).items()}
    else:
        keys = _list_arguments(name)
        if name == "FastKANLayer" and not module.use_base_update:
            keys.remove("base_activation")
    if missing := [key for key in keys if not hasattr(module, key)]:
        raise TypeError(f"cannot save a {name} that has no attribute for its arguments {missing}")
    arguments = {key: _plain(key, getattr(module, key)) for key in keys}
    return {"type": name, "arguments": arguments, "children": children}


def build(description: dict[str, Any]) -> nn.Module:
    """Call this on the meta device: the result has no values yet."""
    name = description["type"]
    arguments = {key: _parse_argument(key, v) for key, v in description["arguments"].items()}
    if name in _LEAVES:
        cls, keys = _LEAVES[name], _list_arguments(name)
        if "bias" not in keys:  # the normalization layers of older torch versions
            arguments.pop("bias", None)
        # A `device` would make the constructor allocate the sizes that the file claims.
        if unknown := arguments.keys() - keys:
            raise ValueError(f"{name} has no stored arguments {sorted(unknown)}")
        if issubclass(cls, Curves) and (activation := arguments.get("base_activation")):
            arguments["base_activation"] = lambda: activation
        return cls(**arguments)
    kind, keys = _CONTAINERS[name]
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    for key in keys:
        setattr(module, key, arguments[key])
    for key, child in description["children"].items():
        module.add_module(key, build(child))
    return module


def check_reproduced(original: nn.Module, rebuilt: nn.Module) -> None:
    """Raise TypeError if `original` was modified in a way that `rebuilt` does not reproduce."""
    originals = dict(original.named_modules(remove_duplicate=False))
    copies = dict(rebuilt.named_modules(remove_duplicate=False))
    for path in originals | copies:
        module, copy = originals.get(path), copies.get(path)
        label = f"{path or 'the model'} ({type(copy if module is None else module).__name__})"
        if module is None or copy is None or type(module) is not type(copy):
            raise TypeError(f"{label} was changed, which a file cannot hold")
        if has_forward_hooks(module):
            raise TypeError(f"{label} has hooks, which a file cannot hold; remove them first")
        # Any other attribute that the user added is unknown to `forward`.
        overrides = {name for name in vars(module) if callable(getattr(type(module), name, None))}
        for name in sorted((vars(copy).keys() | overrides) - _UNCOMPARED_ATTRIBUTES):
            actual = _normalize_sequence(vars(module).get(name))
            if actual != _normalize_sequence(vars(copy).get(name)):
                raise TypeError(
                    f"attribute {name!r} of {label} was changed, which a file cannot hold; "
                    "save the state_dict instead"
                )


def _name(kind: Any) -> str:
    if kind not in _NAMES:
        raise TypeError(
            f"kanext.save knows kanext's models and torch's common layers, but not "
            f"{getattr(kind, '__name__', kind)}; save this model's state_dict instead"
        )
    return _NAMES[kind]


def _list_arguments(name: str) -> list[str]:
    excluded = {"device", "dtype", "args", "kwargs", *_UNSTORED_ARGUMENTS.get(name, ())}
    return [key for key in inspect.signature(_LEAVES[name]).parameters if key not in excluded]


def _plain(key: str, value: Any) -> Any:
    if key == "bias":
        return value is not None
    if isinstance(value, nn.Module):
        return describe(value)
    return {"function": _name(value)} if callable(value) else value


def _parse_argument(key: str, value: Any) -> Any:
    """A constructor's arithmetic on a string or a nested list could allocate any amount."""
    if isinstance(value, dict):
        return _FUNCTIONS[value["function"]] if "function" in value else build(value)
    if isinstance(value, str) and key in _STRING_ARGUMENTS:
        return value
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, int | float | None) for item in items):
        raise ValueError(f"argument {key} must be a number or a list of numbers")
    return _normalize_sequence(value)


def _normalize_sequence(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
