"""The other libraries and backends, each on all cores and in a process of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from experiments.matmul_benchmark.bench import MatmulBench
from experiments.measurement import Measurement
from experiments.mnist_benchmark.bench import MnistBench
from experiments.products import Product, Shape


@dataclass(frozen=True)
class Peers:
    networks: MnistBench
    products: MatmulBench

    def network(self, library: str, name: str, batch_sizes: Sequence[int]) -> list[Measurement]:
        return [self.networks.measure(library, name, size) for size in batch_sizes]

    def product(self, job: Product) -> list[Measurement]:
        return [self.products.product(job)]

    def e2dm(self, blocks: int) -> list[Measurement]:
        """As published: one 64³ product on TenSEAL, times the number of such blocks."""
        (block,) = self.product(Product(Shape.cube(64), "e2dm", "tenseal"))
        return [replace(block, server_seconds=blocks * block.server_seconds)]
