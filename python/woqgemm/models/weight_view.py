"""`layer.weight` of a quantized layer: a tensor whose values are decoded when they are read."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from woqgemm.linear import woq_linear

aten = torch.ops.aten

# By the layer's id, which is not reused while a view keeps the layer alive.
_WHOLE: "weakref.WeakValueDictionary[int, WeightView]" = weakref.WeakValueDictionary()


class WeightView(Tensor):
    """Sizes and strides into the [N, K] weight of a WoqLinear, with no storage of its own.

    A product with the whole weight runs the kernels, and a look-up decodes only its rows. Any other
    operator gets a float copy for the time of the call, and what it writes goes back to the layer.
    """

    layer: Any
    _is_param = True  # makes it an instance of nn.Parameter, which is what tying asks for

    @staticmethod
    def __new__(cls, layer: Any, like: Tensor | None = None) -> "WeightView":
        size: Any = (layer.out_features, layer.in_features) if like is None else like.shape
        # Autograd cannot make an inference tensor the view of an ordinary one.
        with torch.inference_mode(False):
            view = Tensor._make_wrapper_subclass(
                cls,
                size,
                strides=None if like is None else like.stride(),
                storage_offset=None if like is None else like.storage_offset(),
                dtype=layer.dtype,
                device=layer.packed.device,
            )
        view.layer = layer
        return view

    @staticmethod
    def of(layer: Any) -> "WeightView":
        """One object for as long as anyone holds it, so that tied weights compare by identity."""
        view = _WHOLE.get(id(layer))
        if view is None or view.dtype != layer.dtype or not view.is_whole():
            view = _WHOLE[id(layer)] = WeightView(layer)
        return view

    def is_whole(self, *, transposed: bool = False) -> bool:
        n, k = self.layer.out_features, self.layer.in_features
        layout = ((k, n), (1, k)) if transposed else ((n, k), (k, 1))
        return (self.shape, self.stride()) == layout

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if self.is_whole():
            self.layer._write(values, undoable=True)
        elif values is not self:
            self.copy_(values)

    def data_ptr(self) -> int:
        return int(self.layer.packed.data_ptr())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WeightView({list(self.shape)}, {self.dtype}, of {self.layer.packed_weight})"

    # Having this at all keeps nn.TransformerEncoderLayer off its fused float path.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            # torch would expand the weight for a batch, and so hide that it is whole.
            if func in _MATMULS and not kwargs and (result := _left_product(*args)) is not None:
                return result
            if func in _NEED_MEMORY:
                args = (args[0].clone(), *args[1:])
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, linear, reshape and their like arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func in _SHORTCUTS and (result := _SHORTCUTS[func](*args, **kwargs)) is not None:
            return result
        if func.is_view and func is not aten.view.dtype and isinstance(args[0], WeightView):
            layer = args[0].layer
            whole = torch.empty(layer.out_features * layer.in_features, device="meta")
            parts = func(_part(whole, args[0]), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda part: WeightView(layer, part), parts)
        if torch.Tag.inplace_view in func.tags:
            raise TypeError(f"{func} cannot change the shape of a quantized weight in place")
        return _with_floats(func, args, kwargs)


_MATMULS = frozenset({torch.matmul, Tensor.matmul, Tensor.__matmul__})
_NEED_MEMORY = frozenset(
    {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.contiguous, Tensor.__dlpack__}
)


def _part(whole: Tensor, view: Tensor) -> Tensor:
    return whole.as_strided(view.shape, view.stride(), view.storage_offset())


def _with_floats(func: Any, args: Any, kwargs: Any) -> Any:
    floats: dict[Any, Tensor] = {}
    views: dict[int, WeightView] = {}

    def decode(view: WeightView) -> Tensor:
        if view.layer not in floats:
            floats[view.layer] = view.layer.packed_weight.dequantize().to(view.dtype)
        part = _part(floats[view.layer], view)
        views[id(part)] = view
        return part

    plain_args, plain_kwargs = tree_map_only(WeightView, decode, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    parameters = func._schema.arguments
    given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    targets = {view.layer: view for view in tree_leaves(written) if isinstance(view, WeightView)}
    for layer, view in targets.items():
        layer._write(floats[layer], undoable=view.numel() == floats[layer].numel())
    return tree_map_only(Tensor, lambda part: views.get(id(part), part), result)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if isinstance(x, WeightView) or not isinstance(weight, WeightView):
        return None
    if not weight.is_whole(transposed=True) or x.dtype != weight.dtype or x.itemsize > 4:
        return None
    layer = weight.layer
    options = {"precision": layer.precision, "batch_invariant": layer.batch_invariant}
    return woq_linear(x, layer.packed_weight, bias, **options)


def _left_product(weight: Tensor, x: Tensor) -> Tensor | None:
    """`weight @ x`, as Mamba has it."""
    is_plain = isinstance(weight, WeightView) and weight.dim() == 2 and type(x) is Tensor
    if not is_plain or x.dim() < 2 or torch.is_autocast_enabled("cpu"):
        return None
    product = _product(x.mT, weight.T)
    return None if product is None else product.mT.contiguous()


def _biased_product(bias: Tensor, x: Tensor, weight: Tensor, **factors: Any) -> Tensor | None:
    is_plain = not factors and not isinstance(bias, WeightView) and bias.shape == weight.shape[1:]
    return _product(x, weight, bias) if is_plain else None


def _rows(weight: Tensor, rows: Tensor, *_: Any) -> Tensor | None:
    if not isinstance(weight, WeightView) or not weight.is_whole():
        return None
    values: Tensor = weight.layer.packed_weight.dequantize(rows=rows).to(weight.dtype)
    return values


def _indexed_rows(weight: Tensor, indices: list[Tensor]) -> Tensor | None:
    if len(indices) != 1 or indices[0].dtype != torch.int64:
        return None
    return _rows(weight, torch.where(indices[0] < 0, indices[0] + len(weight), indices[0]))


_SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    aten.mm.default: _product,
    aten.addmm.default: _biased_product,
    aten.embedding.default: _rows,
    aten.index.Tensor: _indexed_rows,
}
