import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves

import hemm_torch as hemm
from hemm_torch.compiler.trace.capture import capture
from tests.support import assert_converts, assert_matches

KINDS = [nn.RNN, nn.GRU, nn.LSTM]


@pytest.mark.parametrize("kind", KINDS)
def test_five_steps_encrypted(kind):
    assert_converts(kind(4, 8, batch_first=True), torch.randn(12, 5, 4), tolerance=0.015)


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_a_cell_with_an_encrypted_state(kind):
    cell = kind(3, 4)
    step = (lambda x, h, c: cell(x, (h, c))) if kind is nn.LSTMCell else (lambda x, h, c: cell(x, h + c))
    assert_converts(step, torch.randn(12, 3), torch.randn(12, 4), torch.randn(12, 4), tolerance=0.012)


@settings(max_examples=20)
@given(st.sampled_from(KINDS), st.integers(1, 2), st.integers(1, 4), st.tuples(*[st.booleans()] * 4))
def test_any_stack_traces_exactly_and_keeps_its_batch(kind, layers, steps, flags):
    bias, batch_first, bidirectional, unusual = flags
    special = {nn.RNN: {"nonlinearity": "relu"}, nn.GRU: {}, nn.LSTM: {"proj_size": 2}}[kind] if unusual else {}
    torch.manual_seed(0)
    net = kind(2, 4, layers, bias=bias, batch_first=batch_first, bidirectional=bidirectional, **special).double()
    x = torch.randn(7, steps, 2).double().transpose(0, 1 - batch_first)
    with torch.no_grad():
        captured = capture(net, net, x, 1 - batch_first)
    values = captured.graph.evaluate(captured.rows(captured.example))
    for node, output, wanted in zip(
        captured.graph.outputs, captured.interface.outputs, tree_leaves(net(x)), strict=True
    ):
        assert_matches(output.shaped(torch.from_numpy(values[node]), 7), wanted, 1e-12)


def test_a_packed_sequence_is_refused():
    net = nn.GRU(2, 2)
    with pytest.raises(hemm.HemmError, match="padded"):
        hemm.convert(lambda x: net(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[1], torch.randn(3, 2, 2))
