"""The targets of the additive schemes."""

import operator
import sys
from collections.abc import Iterator
from functools import reduce

import phe
import torch

import hemm_torch as hemm
from experiments.additive_tables.counts import vector_counts
from experiments.additive_tables.jobs import AdditiveProduct, Costs
from experiments.additive_tables.times import AdditiveBench, Square
from experiments.harness.measurement import WorkFailedError
from experiments.harness.units import duration, size
from experiments.harness.verdicts import Verdict, faster
from experiments.harness.work import timed
from experiments.works.products import Shape

LADDER_SIDE = 128
PAILLIER_SHAPE = Shape(128, 128, 8)
LARGE_SHAPE = Shape.cube(256)
LARGE_SECONDS = 14


def counts(_: AdditiveBench) -> Iterator[Verdict]:
    for table, kind in ((1, "multiplications"), (2, "additions")):
        met = [count.met for count in vector_counts(kind).values()]
        target = "at or below the paper's, within sampling noise"
        yield Verdict(f"Table {table}, {kind}", f"{sum(met)} of {len(met)} cells", "", None, target, all(met))


def ladder(bench: AdditiveBench) -> Iterator[Verdict]:
    runs = bench.on_p256(Square(LADDER_SIDE, 8))
    ours, theirs = runs["cussen"].server_seconds, runs["schoolbook"].server_seconds
    yield faster(f"{Shape.cube(LADDER_SIDE)} on P-256, server", ours, "additive-schoolbook", theirs, 8)


def paillier(bench: AdditiveBench) -> Iterator[Verdict]:
    """Both sides get the same ciphertexts and one thread, and must give the same ciphertexts."""
    job = AdditiveProduct(PAILLIER_SHAPE, 8, scheme="paillier")
    print(f"Measuring {job}, and phe's operators", file=sys.stderr)
    model = job.convert().model
    client = hemm.Client(model.spec)
    request, encrypting = timed(client.encrypt, job.inputs)
    response, serving = timed(model, request)
    result, decrypting = timed(client.decrypt, response)

    key = client.public_keys.evaluator.keys
    numbers = [phe.EncryptedNumber(key, number) for number in _numbers(request)]
    products, theirs = timed(_with_operators, job.weights.tolist(), numbers)
    same = [product.ciphertext(be_secure=False) for product in products] == _numbers(response)
    if not (same and torch.equal(result, job.weights @ job.inputs)):
        raise WorkFailedError(f"{job} does not match phe or PyTorch")
    bench.runs[job] = Costs(
        serving, encrypting + decrypting, request.nbytes, response.nbytes, client.public_keys.nbytes
    )
    yield faster(f"{job.shape} on Paillier, server", serving, "phe's operators", theirs, 5)


def large(bench: AdditiveBench) -> Iterator[Verdict]:
    job = AdditiveProduct(LARGE_SHAPE, 8)
    (run,) = bench.measure(job)
    work, memory = f"{job.shape} on Ristretto255", run.peak_memory_bytes
    seconds = run.server_seconds
    yield Verdict(f"{work}, server", duration(seconds), "", None, f"within {LARGE_SECONDS} s", seconds <= LARGE_SECONDS)
    ours = f"{size(memory)}; exact; client {duration(run.client_seconds)}"
    yield Verdict(f"{work}, peak memory", ours, "", None, "under 1 GB", memory < 1e9)


TARGETS = {target.__name__: target for target in (counts, ladder, paillier, large)}


def _with_operators(weights: list[list[int]], numbers: list[phe.EncryptedNumber]) -> list[phe.EncryptedNumber]:
    width = len(weights[0])
    vectors = [numbers[start : start + width] for start in range(0, len(numbers), width)]
    return [reduce(operator.add, map(operator.mul, vector, row)) for vector in vectors for row in weights]


def _numbers(x: hemm.EncryptedTensor) -> list[int]:
    return [int.from_bytes(x.ciphertext_bytes(position), "big") for position in range(x.ciphertext_count)]
