"""Measure the cnn with encrypted weights. Arguments: BATCH_SIZE RESULT."""

import sys
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import hemm_torch as hemm
import models
from examples.mnist.inference import encrypted_model_bytes
from examples.mnist.inputs import bundled_inputs
from experiments.measurement import measure
from experiments.pipelines import Conversion, checked, pipeline

CALLS = 8


def main(batch_size: str, result: str) -> None:
    net = models.load("cnn")
    digits, calibration = bundled_inputs(CALLS * int(batch_size))
    batches = digits.images.split(int(batch_size))
    conversion = Conversion.of(net, batches[0], calibration=calibration, backend="native", encrypt_weights=True)

    start = perf_counter()
    client = hemm.Client(conversion.model.spec)
    keys_made = perf_counter()
    model = conversion.model.encrypt_weights(client.public_keys)
    encryption_seconds = perf_counter() - keys_made

    run = checked("cnn", measure(pipeline(model, client, conversion.seconds + keys_made - start), net, batches))
    model_bytes = encrypted_model_bytes(model, client.public_keys)
    replace(run, model_bytes=model_bytes, model_encryption_seconds=encryption_seconds).save(Path(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
