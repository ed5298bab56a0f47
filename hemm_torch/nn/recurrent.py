"""`RNN`, `GRU`, `LSTM` and their cells, unrolled over a sequence of fixed length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F

from hemm_torch.core import UnsupportedError
from hemm_torch.tensor import implements

_Step: TypeAlias = Callable[[Any, Any, Sequence[Any]], Sequence[Any]]
"""Takes what the weights make of the input and of the hidden state, and the states. Returns the next states."""


def _plain_step(activation: Callable[[Any], Any], given: Any, recurring: Any, states: Sequence[Any]) -> Sequence[Any]:
    return [activation(given + recurring)]


def _gru_step(given: Any, recurring: Any, states: Sequence[Any]) -> Sequence[Any]:
    inputs, hiddens = given.chunk(3, -1), recurring.chunk(3, -1)
    reset, update = ((inputs[gate] + hiddens[gate]).sigmoid() for gate in (0, 1))
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return [candidate + update * (states[0] - candidate)]


def _lstm_step(given: Any, recurring: Any, states: Sequence[Any]) -> Sequence[Any]:
    # Adding after the split lets each gate's part fold into the two layers.
    write, forget, candidate, read = (a + b for a, b in zip(given.chunk(4, -1), recurring.chunk(4, -1), strict=True))
    cell = forget.sigmoid() * states[1] + write.sigmoid() * candidate.tanh()
    return [read.sigmoid() * cell.tanh(), cell]


def _advanced(
    step: _Step, x: Any, states: Sequence[Any], w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> Any:
    return step(F.linear(x, w_ih, b_ih), F.linear(states[0], w_hh, b_hh), states)


def _cell(step: _Step, input: Any, hx: Any, *weights: Any) -> Any:
    states = _advanced(step, input, hx if step is _lstm_step else [hx], *weights)
    return tuple(states) if step is _lstm_step else states[0]


def _layers(
    step: _Step,
    input: Any,
    hx: Any,
    params: Sequence[Any],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    """Returns the outputs of the last layer, and then the final states, as `(layers · directions, batch, size)`."""
    if dropout and train:
        raise UnsupportedError("dropout is in training mode: call eval() on the model first")
    directions, time_dim, finals = 1 + bidirectional, int(batch_first), []
    size, sequence = len(params) // (num_layers * directions), input.unbind(time_dim)
    for layer in range(num_layers):
        outputs = []
        for direction, order in enumerate((1, -1)[:directions]):
            number = layer * directions + direction
            weights, hiddens = list(params[number * size : (number + 1) * size]), []
            projection = weights.pop() if size % 2 else None
            states = [initial[number] for initial in (hx if step is _lstm_step else [hx])]
            for x in sequence[::order]:
                hidden, *others = _advanced(step, x, states, *weights)
                hiddens.append(hidden if projection is None else F.linear(hidden, projection))
                states = [hiddens[-1], *others]
            outputs.append(hiddens[::order])
            finals.append(states)
        sequence = [torch.cat(both, -1) for both in zip(*outputs, strict=True)]
    return torch.stack(sequence, time_dim), *map(torch.stack, zip(*finals, strict=True))


@implements(torch._pack_padded_sequence)
def _pack(*args: Any) -> Any:
    raise UnsupportedError("a packed sequence would show its lengths: run the padded one, and mask the outputs")


_STEPS: dict[str, _Step] = {
    "rnn_tanh": partial(_plain_step, torch.tanh),
    "rnn_relu": partial(_plain_step, torch.relu),
    "gru": _gru_step,
    "lstm": _lstm_step,
}
for _name, _step in _STEPS.items():
    implements(_name)(partial(_layers, _step))
    implements(f"{_name}_cell")(partial(_cell, _step))
