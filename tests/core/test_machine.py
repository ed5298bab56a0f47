import pytest

from hemm_torch.core import machine


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/", {"memory.max": 1000}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 1000, "c/memory.max": 10}),
        ("0::/outside/the/mount", {"memory.max": 1000}),
        ("5:cpu,memory:/a/b\n1:name=systemd:/c", {"memory/a/b/memory.limit_in_bytes": 1000}),
        ("5:memory:/a/b", {"memory/a/b/memory.limit_in_bytes": 2**63, "memory/a/memory.limit_in_bytes": 1000}),
    ],
)
def test_the_least_limit_of_the_control_groups_counts(own, limits, tmp_path, monkeypatch):
    for name, text in {"own": own, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    assert machine.machine_bytes() == 1000
