"""Measure TenSEAL's own tensors on the cnn. Arguments: cnn 1 RESULT."""

import sys
from pathlib import Path
from time import perf_counter

import tenseal as ts
import torch
from torch import Tensor, nn

from experiments.measurement import Pipeline, measure
from experiments.mnist_benchmark.peers.workloads import workload
from models import CNN

RING_DEGREE = 8192
SCALE_BITS = 26
PRIME_BITS = [31, *[SCALE_BITS] * 6, 31]
KERNEL, STRIDE, WINDOWS = 7, 3, 64


def prepare(net: CNN) -> Pipeline:
    start = perf_counter()
    context = ts.context(ts.SCHEME_TYPE.CKKS, RING_DEGREE, coeff_mod_bit_sizes=PRIME_BITS)
    context.global_scale = 2**SCALE_BITS
    context.generate_galois_keys()
    kernels, kernel_biases = (parameter.squeeze().tolist() for parameter in net.conv.parameters())
    hidden_weight, hidden_bias = _plain_operands(net.hidden)
    output_weight, output_bias = _plain_operands(net.output)
    setup_seconds = perf_counter() - start

    def encrypt(image: Tensor) -> ts.CKKSVector:
        windows, _ = ts.im2col_encoding(context, image.squeeze().tolist(), KERNEL, KERNEL, STRIDE)
        return windows

    def serve(windows: ts.CKKSVector) -> ts.CKKSVector:
        channels = [
            windows.conv2d_im2col(kernel, WINDOWS) + bias for kernel, bias in zip(kernels, kernel_biases, strict=True)
        ]
        hidden = ts.CKKSVector.pack_vectors(channels).square().mm(hidden_weight) + hidden_bias
        return hidden.square().mm(output_weight) + output_bias

    return Pipeline(
        encrypt=encrypt,
        serve=serve,
        decrypt=lambda response: torch.tensor(response.decrypt()),
        setup_seconds=setup_seconds,
        ciphertext_bytes=lambda vector: len(vector.serialize()),
        key_bytes=lambda: len(context.serialize(save_secret_key=False)),
    )


def _plain_operands(layer: nn.Linear) -> tuple[ts.PlainTensor, list[float]]:
    return ts.plain_tensor(layer.weight.T.tolist()), layer.bias.tolist()


def main(name: str, batch_size: str, result: str) -> None:
    net, batches = workload(name, int(batch_size))
    if not isinstance(net, CNN) or int(batch_size) != 1:
        sys.exit("this runner measures only the cnn, on one image")
    measure(prepare(net), net, batches).save(Path(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
