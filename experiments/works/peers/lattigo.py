"""Lattigo's own bootstrap, which runs on one thread and needs Go and 14 GB. Two rows fill its complex slots."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from experiments.harness.measurement import WorkFailedError
from experiments.harness.work import Call, Trial
from experiments.works.peers.inputs import random_slots

_MODULE = "github.com/tuneinsight/lattigo/v6@v6.2.0"


def prepare(workload: str, batch_size: int) -> Trial:
    if not shutil.which("go"):
        raise WorkFailedError("Lattigo needs Go, which is not on the PATH.")
    with TemporaryDirectory() as folder:
        shutil.copy(Path(__file__).with_suffix(".go"), folder)
        for command in (["mod", "init", "peer"], ["get", _MODULE], ["mod", "tidy"], ["build"]):
            subprocess.run(["go", *command], cwd=folder, check=True)
        # Without a limit its heap grows to twice what it holds. The program ends when its input does.
        limited, pipe = os.environ | {"GOMEMLIMIT": "12GiB"}, subprocess.PIPE
        process = subprocess.Popen([Path(folder, "peer")], stdin=pipe, stdout=pipe, text=True, env=limited)

    def answer() -> Any:
        if not (process.stdout and (line := process.stdout.readline())):
            raise WorkFailedError("Lattigo ended early, perhaps for lack of memory.")
        return json.loads(line)

    def call(rows: Tensor) -> Call:
        print(json.dumps(rows.tolist()), file=process.stdin, flush=True)
        own = answer()
        return Call(torch.tensor(own["Rows"], dtype=torch.float64), own["Server"], own["Client"])

    setup, batches = answer(), random_slots(batch_size, calls=2)
    return Trial(call, torch.clone, batches, setup["Seconds"], lambda: setup["KeyBytes"], process=process.pid)
