"""What the tests of files share."""

import io
import json
from dataclasses import dataclass
from pathlib import Path

import hemm_torch as hemm
from hemm_torch.deploy.files import from_bytes, to_bytes
from hemm_torch.formats.container import FrameReader, FrameWriter

FIXTURES = Path(__file__).parent / "fixtures"


def again(obj, keys=None):
    return from_bytes(to_bytes(obj), keys)


def served(model, *inputs):
    """The result when everything goes through bytes, and the loaded model."""
    server = again(model)
    client = hemm.Client(again(model.spec), insecure=True)
    assert server.spec == client.spec == model.spec
    assert server.spec.fingerprint == client.spec.fingerprint == model.spec.fingerprint
    assert server.plan.details() == model.plan.details()
    assert to_bytes(server) == to_bytes(model)
    request = again(client.encrypt(*inputs), again(client.public_keys))
    return client.decrypt(again(server(request), client)), server


@dataclass
class Parts:
    """A file taken apart, so that a test can change it and give it valid checksums again."""

    kind: str
    document: object
    lists: list
    version: int

    @staticmethod
    def of(data):
        frames = FrameReader(io.BytesIO(data), len(data), "a test's file")
        parts = Parts(frames.kind, json.loads(frames.frame()), [], frames.version)
        while frames.remaining:
            parts.lists.append(list(frames.items()))
        return parts

    def __bytes__(self):
        frames = FrameWriter(stream := io.BytesIO(), self.kind, self.version)
        frames.frame(json.dumps(self.document).encode())
        for items in self.lists:
            frames.items(items)
        return stream.getvalue()
