"""The private functions of torch and transformers that programs lean on still do their jobs."""

import collections
import sys

import torch
from torch import nn

from woqgemm.program import internals


def test_a_dicts_version_changes_with_each_way_to_write_to_it():
    module, ordered = nn.Linear(1, 1), collections.OrderedDict()

    def set_attribute(value):
        module.in_features = value

    for watched, change in ((vars(module), set_attribute), (ordered, ordered.setdefault)):
        for value in range(2, 100):  # often enough for the interpreter to specialize
            before = internals.dict_version(watched)
            assert internals.dict_version(watched) == before
            change(value)
            assert internals.dict_version(watched) != before


def test_a_storage_knows_whether_a_tensor_uses_it():
    view = torch.empty(4)[1:]
    storage = view.untyped_storage()
    assert not internals.is_only_holder(storage)
    del view
    assert internals.is_only_holder(storage)


def test_composite_operators_and_observers_are_told_apart():
    aten = torch.ops.aten
    assert internals.is_composite(aten.linear.default) and not internals.is_composite(
        aten.mm.default
    )
    assert not internals.is_observed(own_function_modes=0)
    for observer in (torch.autocast("cpu"), torch.device("cpu"), internals.DispatchMode()):
        with observer:
            assert internals.is_observed(own_function_modes=0)


def test_only_a_module_without_hooks_is_called_from_call_impl_itself():
    class Spy(nn.Module):
        def forward(self):
            return sys._getframe(1).f_code is nn.Module._call_impl.__code__, sys._getframe(3)

    spy = Spy()
    assert spy() == (True, sys._getframe())
    spy.register_forward_pre_hook(lambda *_: None)
    assert not spy()[0]
