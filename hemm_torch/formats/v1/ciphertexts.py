"""Writes and reads lists of ciphertexts, each serialized by its backend."""

from hemm_torch.backends.evaluator import Ciphertexts, Evaluator
from hemm_torch.backends.protocol import Ciphertext
from hemm_torch.formats.container import require
from hemm_torch.formats.document import Reader, Writer

_SLOTS_AT_ONCE = 2**18


def write_ciphertexts(x: Ciphertexts, evaluator: Evaluator, writer: Writer) -> None:
    parts = x.split(_SLOTS_AT_ONCE // evaluator.parameters.slots)
    writer.lists.append(item for part in parts for item in evaluator.write(part).items)


def read_ciphertexts(count: int, level: int, evaluator: Evaluator, reader: Reader) -> Ciphertexts:
    require(level <= evaluator.parameters.depth, "its ciphertexts are above the top level")
    items: list[Ciphertext] = []
    for run in reader.frames.runs():
        require(len(items) + len(run) <= count, "it has too many ciphertexts")
        items += evaluator.read(Ciphertexts(run, level)).items
    require(len(items) == count, "it has too few ciphertexts")
    return Ciphertexts(items, level)
