"""Writes models of format 1 at 128 bits: `python -m tests.release.make_fixtures [NAME ...]`.

It must run on commit 3b48997, the release whose files these are, and it refuses to write any other format. The OpenFHE
cases need a Python that has OpenFHE. A fixture that a later version fails on shows a fault in that version, and must
not be written again.
"""

import argparse

import torch
from torch import nn

import hemm_torch as hemm
from hemm_torch.deploy.files import to_bytes
from tests.release.support import FIXTURES, hybrid_net
from tests.support import HAS_OPENFHE

CASES = {}


def uniform(*shape):
    return 2 * torch.rand(shape) - 1


def whole(*shape):
    return torch.randint(-9, 10, shape)


def case(name, build, *, batches=(), full=True, sealed=False, **options):
    """Adds a case, whose `build` gives a function and its inputs.

    The function is called on all those inputs if `full`, and on their first rows for each of `batches`. A `sealed`
    model has its weights encrypted for a client that is saved with it. The options are those of `convert`.
    """
    CASES[name] = build, batches, full, sealed, options


def linear(rows, inputs, outputs, **settings):
    return lambda: (nn.Linear(inputs, outputs, **settings), uniform(rows, inputs))


def product(n, m, p, draw=uniform):
    return lambda: (torch.matmul, draw(n, m), draw(m, p))


def plain_left(n, m, p):
    return lambda: (torch.matmul, hemm.plain(uniform(n, m)), uniform(m, p))


def plain_right(n, m, p):
    return lambda: (torch.matmul, uniform(n, m), hemm.plain(uniform(m, p)))


def mlp():
    return nn.Sequential(nn.Linear(12, 8), nn.SiLU(), nn.Linear(8, 3)), uniform(16, 12)


def cnn():
    norm = nn.BatchNorm2d(3)
    norm.running_mean, norm.running_var = uniform(3) / 4, torch.rand(3) + 0.5
    norm.weight.data, norm.bias.data = torch.rand(3) + 0.5, uniform(3) / 4
    first = [nn.Conv2d(1, 3, 5, stride=2, padding=2), norm, nn.SiLU(), nn.AvgPool2d(2)]
    net = nn.Sequential(*first, nn.Conv2d(3, 4, 3, padding=1), nn.Flatten(), nn.Linear(64, 5))
    return net, torch.rand(12, 1, 16, 16)


def pruned():
    layer = nn.Linear(96, 64)
    layer.weight.data *= torch.rand(64, 96) < 0.04
    return layer, uniform(2, 96)


def squares():
    first, second = nn.Linear(32, 16), nn.Linear(16, 2)
    return lambda x: second(first(x).square()), uniform(16, 32).repeat(256, 1)


def tokens():
    across, along = nn.Linear(6, 5), nn.Linear(8, 3)
    return lambda x: along(across(x).square().mT), uniform(2, 8, 6)


def attention_block():
    attention, norm = nn.MultiheadAttention(4, 2, batch_first=True).eval(), nn.LayerNorm(4)
    return lambda x: norm(x + attention(x, x, x, need_weights=False)[0]), uniform(12, 4, 4) / 4 + torch.arange(4) / 2


def masked():
    def pool(x, mask):
        kept = x * mask.unsqueeze(-1)
        return {"sum": kept.sum(1), "squares": kept * kept}

    return pool, uniform(3, 5, 4), hemm.plain(torch.rand(3, 5) < 0.6)


def unscaled():
    sizes, layer = torch.tensor([1e-3, 1, 1e5, 30, 1e-2]), nn.Linear(5, 3)
    layer.weight.data /= sizes
    return layer, uniform(16, 5) * sizes


def deep():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), 2 * uniform(16, 4)


def heads():
    return lambda q, k, v: (q @ k.mT) @ v, *uniform(3, 1, 2, 4, 3)


def chain():
    return lambda a, b, c: a @ b @ c, uniform(3, 4), uniform(4, 5), uniform(5, 7)


def between_layers():
    layer = nn.Linear(3, 2)
    return lambda a, b: layer((a.square() + a) @ b.square()), uniform(4, 5), uniform(5, 3)


def gram(n, m):
    return lambda: (lambda x: x @ x.T, uniform(n, m))


def scaled():
    weights, bias = uniform(12, 7), uniform(7)
    return lambda x: -0.25 * (x @ weights) + bias, uniform(20, 12)


def scaled_product():
    bias = uniform(6)
    return lambda a, b: 0.5 * (a @ b.T) - bias, uniform(9, 12), uniform(6, 12)


def weights_on_the_left():
    weights = uniform(7, 12)
    return lambda x: weights @ x, uniform(12, 20)


def long_stack():
    """It has the 2²² multiply-adds from which `blas` leaves the slots."""
    return nn.Linear(48, 48), uniform(16, 48).repeat(128, 1)


def whole_layer():
    weights, bias = whole(8, 6), whole(6)
    return lambda x: x @ weights + bias, whole(4, 8)


def whole_polynomial():
    weights = whole(6, 4)
    return lambda x: (x @ weights) ** 2 + 3, whole(3, 6)


def two_inputs():
    first, second = whole(5, 3), whole(4, 3)
    return lambda x, y: x @ first - 2 * (y @ second) + 1, whole(2, 5), whole(2, 4)


def float_layers():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(8, 3)), torch.rand(4, 1, 6, 6)


case("cnn", cnn, batches=[1, 2], full=False, batch_sizes=1)
case("dense", linear(2, 80, 64), batches=[1])
case("dense-diagonal", linear(2, 80, 64), batches=[1], algorithm="diagonal")
case("pruned", pruned, algorithm="diagonal")
case("batch-sizes", squares, batches=[1, 512], batch_sizes=[1, 512, 4096])
case("tokens", tokens, batches=[1])
case("attention-block", attention_block, batches=[1], full=False, batch_sizes=1, bootstrap=False, tolerance=0.02)
case("plain-input", masked)
case("feature-sizes", unscaled)
case("bootstrapped-native", deep, bootstrap=True)
case("bootstrapped-openfhe", deep, bootstrap=True, backend="openfhe")

case("product-attention", heads, algorithm="attention")
case("product-bicyclic", product(7, 9, 8), algorithm="bicyclic")
case("product-bicyclic-block", product(40, 12, 70), algorithm="bicyclic-block")
case("product-bicyclic-log", product(5, 8, 7), algorithm="bicyclic-log")
case("product-bicyclic-segmented", product(5, 6, 7), algorithm="bicyclic-segmented")
case("product-bicyclic-strassen", product(70, 70, 70), algorithm="bicyclic-strassen")
case("product-e2dm", product(6, 7, 5), algorithm="e2dm")
case("product-replicate", product(3, 4, 5), algorithm="replicate")
case("product-smmhe", product(6, 7, 5), algorithm="smmhe")
case("product-smmhe-masked", product(64, 8, 64), algorithm="smmhe")
case("product-chain", chain, algorithm="bicyclic")
case("product-between-layers", between_layers, algorithm="smmhe", batch_dim=None)
case("product-plain-left", plain_left(5, 6, 7), algorithm="bicyclic")
case("product-plain-right", plain_right(5, 6, 7), algorithm="e2dm", batch_dim=None)
case("product-weights", linear(5, 6, 7), algorithm="smmhe")
case("product-gram", gram(5, 6))
case("product-stack", lambda: (torch.matmul, uniform(3, 4, 5), uniform(3, 5, 3)), batches=[1], algorithm="bicyclic")

case("blas", long_stack, batches=[3], algorithm="blas")
case("blas-chopping", long_stack, algorithm="blas", precision=18)
case("blas-rlwe-only", long_stack, algorithm="blas", rlwe_only=True)
for _name in ("blas-shared-a", "blas-mlwe", "blas-precomputed"):
    case(_name, scaled, batches=[3], algorithm=_name)
    case(f"{_name}-rlwe-only", scaled, algorithm=_name, rlwe_only=True)
# At a precision of 7 bits these fit the smallest ring, which is several times faster.
for _name in ("blas-transpose", "blas-rgsw"):
    case(_name, scaled_product, algorithm=_name, precision=7)
    case(f"{_name}-rlwe-only", product(9, 12, 6), algorithm=_name, rlwe_only=True)
    case(f"{_name}-weights", scaled, algorithm=_name, precision=7)
case("blas-rgsw-gram", gram(9, 12), algorithm="blas-rgsw", precision=7)
case("blas-mlwe-plain-left", plain_left(7, 12, 20), algorithm="blas-mlwe")
case("blas-mlwe-weights-left", weights_on_the_left, algorithm="blas-mlwe")

case("tenseal-ckks", mlp, backend="tenseal", batch_sizes=1)
case("tenseal+native-ckks", mlp, backend="tenseal+native", batch_sizes=1)
case("tenseal-bfv", whole_polynomial, scheme="bfv", backend="tenseal")
case("tenseal-bfv-product", product(3, 4, 5, whole), scheme="bfv", backend="tenseal")
case("openfhe-ckks", mlp, backend="openfhe", batch_sizes=1)
case("openfhe-bfv", whole_polynomial, scheme="bfv", backend="openfhe")
case("openfhe-bgv", whole_polynomial, scheme="bgv", backend="openfhe")
case("openfhe-bgv-product", product(3, 4, 5, whole), scheme="bgv", backend="openfhe")

case("elgamal-cussen", whole_layer, batches=[1], scheme="elgamal", algorithm="cussen")
case("elgamal-schoolbook", whole_layer, scheme="elgamal", algorithm="additive-schoolbook")
case("elgamal-strassen", whole_layer, batches=[3], scheme="elgamal", algorithm="additive-strassen")
case("elgamal-p256", whole_layer, scheme="elgamal", curve="p256")
case("elgamal-quantized", float_layers, scheme="elgamal", bits=9)
case("elgamal-two-inputs", two_inputs, scheme="elgamal")
case("paillier", two_inputs, scheme="paillier")
case("paillier-quantized", linear(2, 4, 3), scheme="paillier", algorithm="additive-schoolbook")

case("encrypted-weights-diagonal", mlp, encrypt_weights=True, algorithm="diagonal", batch_sizes=1)
case("encrypted-weights-e2dm", linear(4, 4, 4), encrypt_weights=True, algorithm="e2dm")
case("sealed-diagonal", linear(1, 2, 2), sealed=True, encrypt_weights=True, algorithm="diagonal", precision=8)
case("sealed-bicyclic", linear(1, 2, 3), sealed=True, encrypt_weights=True, algorithm="bicyclic", precision=8)


def save(obj, name):
    if int.from_bytes(to_bytes(obj)[8:12], "little") != 1:
        raise SystemExit("This version does not write format 1. Run the script on commit 3b48997.")
    hemm.save(obj, FIXTURES / name)


def folded(tensor):
    """Gives a long tensor whose first 16 rows repeat as those rows and their number of repeats, to save room."""
    times = len(tensor) // 16
    repeats = times > 1 and len(tensor) % 16 == 0 and torch.equal(tensor, torch.cat([tensor[:16]] * times))
    return (tensor[:16], times) if repeats else (tensor, 1)


def write_case(name):
    build, batches, full, sealed, options = CASES[name]
    function, *example = build()
    if isinstance(function, nn.Module):
        function.eval()
    model = hemm.convert(function, tuple(example), **options)
    inputs = [getattr(x, "tensor", x) for x in example]
    calls = []
    for given in [inputs] * full + [[x[:rows] for x in inputs] for rows in batches]:
        short, repeats = folded(given[0]) if len(given) == 1 else (None, 1)
        given = given if repeats == 1 else [short]
        calls.append({"inputs": given, "expected": function(*given), "repeats": repeats})
    if sealed:
        client = hemm.Client(model.spec)
        model = model.encrypt_weights(client.public_keys)
    save(model, f"{name}.model")
    save(model.spec, f"{name}.spec")
    if sealed:
        client.save_secret(FIXTURES / f"{name}.secret", overwrite=True)
    record = {
        "calls": calls,
        "tolerance": tolerance_of(model, options),
        "fingerprint": model.spec.fingerprint,
        "algorithms": [[step.algorithm for step in x.steps if step.algorithm] for x in model.plan.schedules],
    }
    save(record, f"{name}.tensors")


def tolerance_of(model, options):
    """Gives the error that the options promise, relative to the largest output, with twice the room for noise."""
    plan = model.plan
    if plan.quantization:
        return 1.01 * plan.quantization.error + 1e-6
    if plan.parameters.scheme != "ckks":
        return 0
    approximates = any((step.degree or 0) > 2 for step in plan.steps)
    return 2.0 ** (1 - options.get("precision", 10)) + approximates * options.get("tolerance", 0.01)


def write_hybrid():
    net, x = hybrid_net(), uniform(4, 5, 6)
    server = hemm.hybrid(net, x[:1], layers=["0", "2"], calibration=x, algorithm={"2": "blas-mlwe"}).server_model
    save(server, "hybrid.model")
    save(server.specs, "hybrid.spec")
    fingerprints = {name: layer.spec.fingerprint for name, layer in server.specs.items()}
    save({"input": x, "expected": net(x), "fingerprints": fingerprints}, "hybrid.tensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the cases to write; by default all that this Python can")
    names = parser.parse_args().names or [name for name in [*CASES, "hybrid"] if HAS_OPENFHE or "openfhe" not in name]
    FIXTURES.mkdir(exist_ok=True)
    for name in names:
        torch.manual_seed(0)
        with torch.no_grad():
            write_hybrid() if name == "hybrid" else write_case(name)


if __name__ == "__main__":
    main()
