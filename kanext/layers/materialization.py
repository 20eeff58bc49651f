"""Initialization of layers that transformers' `from_pretrained` does not find in a checkpoint."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from kanext._torch_compat import get_tensor_version

_INITIALIZED_FLAG = "_is_hf_initialized"


class MaterializedModule(nn.Module):
    """A module that initializes the tensors which `from_pretrained` leaves uninitialized.

    That method builds the model on the meta device, assigns the checkpoint's tensors with a flag,
    and assigns `torch.empty` for the missing ones. It then initializes the classes that it knows,
    never calls `reset_parameters`, and sets the same flag on every module.
    """

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not (value.is_meta or value.is_inference()):
            previous = getattr(self, name, None)
            if isinstance(previous, Tensor) and previous.is_meta:
                vars(self).setdefault("_materialized_versions", {})[name] = get_tensor_version(
                    value
                )
        elif name == _INITIALIZED_FLAG and value:
            self._initialize_missing_tensors()
        super().__setattr__(name, value)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        vars(self).pop("_materialized_versions", None)  # assign=True supplies real values

    @torch.no_grad()
    def _initialize_missing_tensors(self) -> None:
        versions = vars(self).pop("_materialized_versions", {})
        tensors = dict(chain(self.named_parameters(), self.named_buffers()))
        # A changed version means that the model's own `_init_weights` has written the tensor.
        missing = {
            name
            for name, tensor in tensors.items()
            if not hasattr(tensor, _INITIALIZED_FLAG)
            and versions.get(name, 0) == get_tensor_version(tensor)
        }
        if not missing & versions.keys():
            return
        loaded = {name: tensor.clone() for name, tensor in tensors.items() if name not in missing}
        for module in self.modules():  # an activation may have parameters too
            getattr(module, "reset_parameters", lambda: None)()
        for name, value in loaded.items():
            tensors[name].copy_(value)
