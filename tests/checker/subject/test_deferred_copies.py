"""Putting off a copy changes nothing but the time that it takes."""

import copy

import pytest
import torch
from torch import nn

from fusedserve.checker.subject.deferred_copies import DeferredCopies

from cases import DEVICE


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.tied = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(3, 4)
        self.recurrent = nn.GRU(4, 4)
        self.tied.weight = self.linear.weight
        self.halves = nn.ParameterList([*torch.randn(2, 4)])  # of one storage
        self.register_buffer("transposed", self.linear.weight.detach().T, persistent=False)
        self.row = self.linear.weight.data[1]  # which stays on the host
        self.register_load_state_dict_post_hook(type(self).pack)

    def pack(self, _):
        self.packed = torch.cat([self.norm.weight, self.linear.bias]) * 2
        self.copied = copy.deepcopy(self.tied.bias)
        self.version = self.recurrent.weight_hh_l0._version


def build(state, move):
    torch.manual_seed(1)
    model = Model()
    model.load_state_dict(state)
    return move(model)


def held(model):
    names = ("transposed", "row", "packed", "copied", "version")
    return model.state_dict() | {name: getattr(model, name) for name in names}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@torch.no_grad()
def test_the_model_is_as_without_it(dtype):
    torch.manual_seed(0)
    state = {key: value.clone() for key, value in Model().to(DEVICE).state_dict().items()}
    before = copy.deepcopy(state)
    with DeferredCopies(state.values()):
        model = build(state, lambda model: model.to(DEVICE, dtype))
    want = build(state, lambda model: model.to(DEVICE, dtype))
    torch.testing.assert_close(held(model), held(want), rtol=0, atol=0)
    for weight in model.parameters():
        weight.zero_()
    torch.testing.assert_close(state, before, rtol=0, atol=0)


@torch.no_grad()
def test_a_tensor_that_is_moved_is_never_written_on_the_host():
    source, layer = torch.ones(4, 3), nn.Linear(3, 4, bias=False)
    on_the_host = layer.weight.zero_().detach().numpy()
    with DeferredCopies([source]) as copies:
        layer.load_state_dict({"weight": source})
        assert copies.values_of(layer.weight).data_ptr() == source.data_ptr()
        layer.to(torch.float64)
        assert layer.weight.all()
        assert not on_the_host.any()


def test_other_tensors_are_copied_at_once():
    other, target = torch.ones(3), torch.zeros(3)
    with DeferredCopies([torch.ones(3)]):
        target.copy_(other)
        other.zero_()
    assert target.all()
