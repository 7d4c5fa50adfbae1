"""An embedding that looks its rows up in the packed weight of the linear layer it is tied to."""

import functools
from typing import Any

from torch import Tensor, nn

from woqgemm import migrations
from woqgemm.models.linear import StateWithViews, WoqLinear

__getattr__ = migrations.old_names(__name__)


class WoqEmbedding(nn.Embedding):
    """Holds no weight: `linear` does, and only `linear` is in a `state_dict`."""

    linear: WoqLinear

    def __init__(self, linear: WoqLinear) -> None:
        nn.Module.__init__(self)
        self.num_embeddings, self.embedding_dim = linear.out_features, linear.in_features
        self.padding_idx = self.max_norm = None
        self.norm_type, self.scale_grad_by_freq, self.sparse = 2.0, False, False
        self.__dict__["linear"] = linear  # not a child, which would be saved twice

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.linear.weight

    def forward(self, input: Tensor) -> Tensor:
        return self.linear.packed_weight.dequantize(rows=input, dtype=self.linear.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            setattr(self.linear, name, value)
        else:
            super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if isinstance(destination, StateWithViews):
            destination[prefix + "weight"] = self.weight
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        """A float model's state may have a tied weight under this name alone."""
        key = prefix + "weight"
        if getattr(state_dict.get(key), "shape", None) == self.weight.shape:
            if "linear" in self._modules:
                state_dict[prefix + "linear.weight"] = state_dict.pop(key)
            else:
                self.weight = state_dict.pop(key)  # type: ignore[misc]
        super()._load_from_state_dict(state_dict, prefix, *others)

    @classmethod
    def blank(cls, original: type) -> Any:
        """An instance with no attributes yet, that acts as `original` does. Pickles call this."""
        return object.__new__(_tied_class(original))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A class that _tied_class made cannot be found by name, but the one it came from can.
        return WoqEmbedding.blank, (float_class(self),), nn.Module.__getstate__(self)


@functools.cache
def _tied_class(original: type) -> type:
    """Puts WoqEmbedding under a subclass, whose `super().forward()` then reads packed rows."""
    if original is nn.Embedding:
        return WoqEmbedding
    return type(f"Woq{original.__name__}", (original, WoqEmbedding), {})


def tie_embedding(embedding: nn.Embedding, linear: WoqLinear) -> WoqEmbedding:
    """Returns a module that acts as `embedding` does, scaling included, on `linear`'s weight."""
    tied: WoqEmbedding = WoqEmbedding.blank(type(embedding))
    tied.__dict__.update(embedding.__dict__, linear=linear)
    tied._parameters = {name: p for name, p in embedding._parameters.items() if name != "weight"}
    return tied


def float_class(embedding: WoqEmbedding) -> type:
    return nn.Embedding if type(embedding) is WoqEmbedding else type(embedding).__bases__[0]
