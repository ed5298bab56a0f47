import pytest
import torch

import hemm_torch as hemm
from tests.support import assert_converts, assert_matches, general_client

EQUATIONS = [
    ("bhqd,bhkd->bhqk", (2, 2, 3, 2), (2, 2, 4, 2)),
    ("bqhd, bkhd -> bhqk", (2, 3, 2, 2), (2, 4, 2, 2)),
    ("...ij,...jk", (2, 1, 3, 2), (3, 2, 4)),
    ("i...j,j->...", (2, 3, 4), (4,)),
    ("ba,Ca", (2, 3), (4, 3)),
    ("bhd,hde->bhe", (3, 2, 4), (2, 4, 3)),
    ("ij,ij->", (2, 3), (2, 3)),
    ("ij,jk->ik", (2, 1), (3, 4)),
    ("i,j->ji", (2,), (3,)),
    ("iij,jk->i", (2, 2, 3), (3, 2)),
    (",i->i", (), (3,)),
    ("ii", (3, 3)),
    ("ijk->kj", (2, 3, 4)),
    ("bi,oij,bj->bo", (2, 3), (2, 3, 2), (2, 2)),
]


@pytest.mark.parametrize("case", EQUATIONS, ids=lambda case: case[0])
@pytest.mark.parametrize("encrypted", ["first", "last", "all"])
def test_einsum_matches_pytorch(case, encrypted):
    equation, *shapes = case
    client, operands = general_client(depth=6), [torch.randn(shape) for shape in shapes]
    chosen = {"first": [0], "last": [len(shapes) - 1], "all": range(len(shapes))}[encrypted]
    mixed = [client.encrypt(x) if position in chosen else x for position, x in enumerate(operands)]
    assert_matches(client.decrypt(torch.einsum(equation, *mixed)), torch.einsum(equation, *operands))


def test_einsum_with_weights_is_one_layer_on_any_batch():
    weights = torch.randn(2, 4, 3)
    model = assert_converts(lambda x: torch.einsum("bhd,hde->beh", x, weights), torch.randn(3, 2, 4))
    assert model.plan.parameters.depth == 1
    assert model(torch.zeros(7, 2, 4)).shape == (7, 3, 2)


def test_a_wrong_equation_is_refused():
    with pytest.raises(hemm.HemmError, match="einsum"):
        torch.einsum("ij,jk->ik", general_client().encrypt(torch.ones(2, 3)), torch.ones(4, 2))


@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0.5, -0.25), (0, 2)])
def test_baddbmm(beta, alpha):
    start = torch.randn(3, 3) if beta else torch.full((3, 3), torch.nan)
    assert_converts(lambda a, b: torch.baddbmm(start, a, b.mT, beta=beta, alpha=alpha), *torch.randn(2, 2, 3, 4))
