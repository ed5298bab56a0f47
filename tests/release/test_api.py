"""The released names, signatures, attributes, commands and routes are all still there. Later versions may add more."""

import hashlib
import importlib
import json
from functools import cache
from operator import attrgetter

import httpx
import pytest
import torch

import hemm_torch as hemm
from hemm_torch.deploy.files import from_bytes, to_bytes
from tests.release.make_api import MODULES, SNAPSHOT, commands, parameters_of
from tests.release.support import FIXTURES, assert_right, hybrid_net, record_of

RELEASED = json.loads(SNAPSHOT.read_text())
COMMANDS = [title.removeprefix("hemm-torch ") for title in RELEASED if title not in MODULES]
ALGORITHMS = {
    *("additive-schoolbook", "additive-strassen", "attention", "cussen", "diagonal", "e2dm", "replicate", "smmhe"),
    *("bicyclic", "bicyclic-block", "bicyclic-log", "bicyclic-segmented", "bicyclic-strassen"),
    *("blas", "blas-mlwe", "blas-precomputed", "blas-rgsw", "blas-shared-a", "blas-transpose"),
}
current_commands = cache(commands)


def imported(name):
    extra = name.removeprefix("hemm_torch.")
    if extra in ("mlflow", "ray"):
        pytest.importorskip(extra)
    return importlib.import_module(name)


def accepts_the_same_calls(released, current):
    """Released parameters keep their names, kinds, defaults and positions, and any new one is optional."""
    before, now = ([x for x in side if x[0] not in ":*"] for side in (released, current))
    variadic = any(x[0] == "*" and x[1] != "*" for x in released)
    return (
        (now if variadic else now[: len(before)]) == before
        and set(released) <= set(current)
        and all("=" in x or x[0] == "*" for x in current if x not in released)
    )


def assert_has(obj, names):
    assert [name for name in names.split() if not hasattr(obj, name)] == []


@pytest.mark.parametrize(
    ("current", "accepted"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=0, *, e=0, c=2, **others: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(current, accepted):
    assert accepts_the_same_calls(["a", "b=1", ":c=2"], parameters_of(current)) == accepted


@pytest.mark.parametrize("name", MODULES)
def test_a_module_exports_its_released_names(name):
    assert {x for x in RELEASED[name] if "." not in x} <= set(imported(name).__all__)


@pytest.mark.parametrize("name", MODULES)
def test_functions_classes_and_methods_accept_their_released_calls(name):
    module, changed = imported(name), {}
    for path, released in RELEASED[name].items():
        owner, _, member = path.rpartition(".")
        if released is None and owner:
            # A property may become a field, which only instances have.
            kind = getattr(module, owner)
            assert member in {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}, path
        elif released is not None:
            current = parameters_of(attrgetter(path)(module))
            if not accepts_the_same_calls(released, current):
                changed[path] = released, current
    assert changed == {}


def test_every_released_algorithm_keeps_its_name():
    assert set(hemm.algorithms()) >= ALGORITHMS


@pytest.mark.parametrize("source", ["loaded", "converted"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dense-diagonal", {"algorithm": "diagonal"}),
        ("blas-mlwe", {"algorithm": "blas-mlwe"}),
        ("elgamal-quantized", {"scheme": "elgamal"}),
    ],
    ids=["slots", "coefficients", "additive"],
)
def test_plans_and_specs_have_their_released_attributes(name, options, source):
    if source == "loaded":
        model = hemm.load(FIXTURES / f"{name}.model")
        assert model.network is None
    else:
        model = hemm.convert(torch.nn.Linear(4, 3), torch.rand(2, 4), **options)
    plan, step = model.plan, model.plan.steps[0]
    assert (type(model), isinstance(model.spec, hemm.Spec)) == (hemm.EncryptedModel, True)
    assert isinstance(plan, hemm.Plan)
    assert isinstance(step, hemm.Step)
    assert_has(plan, "backend parameters schedules steps rotation_keys key_bytes quantization peak_bytes")
    assert_has(plan.schedules[0], "lanes steps client_seconds bytes_up bytes_down")
    assert_has(step, "name folded shape algorithm degree layout levels counts seconds range proved bootstraps")
    assert_has(step.range, "low high")
    assert_has(model.spec, "backend parameters fingerprint")
    assert_has(plan.parameters, "scheme ring_degree depth security modulus_bits")
    assert step.algorithm in str(plan)
    if "scheme" in options:
        assert_has(plan.quantization, "bits error")


def test_an_exact_plan_has_its_plaintext_modulus():
    largest = record_of("tenseal-bfv")["calls"][0][1].abs().max()
    assert hemm.load(FIXTURES / "tenseal-bfv.model").plan.parameters.plain_modulus > 2 * largest


def test_an_explanation_has_its_released_attributes():
    explanation = hemm.explain(3, 4, 5)
    assert explanation.chosen == explanation.candidates[0].algorithm
    assert {candidate.algorithm for candidate in explanation} >= ALGORITHMS
    for candidate in explanation:
        assert_has(candidate, "algorithm counts depth ring_degree key_bytes seconds objection")
    counts = explanation["bicyclic-log"].counts
    assert (counts["multiplications"], counts["plain_multiplications"]) == (1, 0)
    assert counts["rotations"] > 0
    assert explanation["diagonal"].objection


def test_reports_have_their_released_attributes():
    x = hemm.load(FIXTURES / "hybrid.tensors")["input"]
    split = hemm.hybrid(hybrid_net(), x[:1], layers="0", calibration=x)
    assert_has(split, "client_model server_model")
    assert_has(split.server_model, "specs")
    assert_has(report := split.report(), "client_layers key_sets key_bytes security")
    for traffic in (report.total, report.layers["0"]):
        assert_has(traffic, "round_trips bytes_up bytes_down client_seconds server_seconds")
    model = hemm.convert(torch.nn.Linear(6, 2), x)
    errors = hemm.error_report(model, hemm.Client(model.spec), x)
    assert_has(errors.layers[0], "name largest approximation noise total in_range")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_its_released_arguments(command):
    released, current = RELEASED[f"hemm-torch {command}"], current_commands()[command]
    for name, before in released.items():
        now = current[name]
        assert (now.get("values"), now.get("default")) == (before.get("values"), before.get("default")), name
        assert "choices" not in now or set(before.get("choices", [None])) <= set(now["choices"]), name
    assert [
        name for name, now in current.items() if "required" in now and "required" not in released.get(name, {})
    ] == []


def test_the_server_answers_on_its_released_routes():
    model, record = hemm.load(FIXTURES / "dense.model"), record_of("dense")
    (inputs, expected), token = record["calls"][0], {"Authorization": "Bearer sesame"}
    with (
        hemm.serving(model, token="sesame") as url,
        httpx.Client(base_url=url, headers=token, trust_env=False, timeout=60) as http,
    ):
        assert httpx.get(f"{url}/health", trust_env=False).json().items() >= {"status": "ok", "queued": 0}.items()
        refusal = httpx.get(f"{url}/v1/spec", trust_env=False)
        assert (refusal.status_code, "detail" in refusal.json()) == (401, True)
        assert http.get("/v1/limits").json().keys() >= {"max_request_bytes", "max_key_bytes"}

        client = hemm.Client(from_bytes(http.get("/v1/spec").content, kind="spec"))
        keys, request = to_bytes(client.public_keys), to_bytes(client.encrypt(*inputs))
        path = f"/v1/keys/{hashlib.sha256(keys).hexdigest()}"
        assert http.head(path).status_code == http.post(f"{path}/run", content=request).status_code == 404
        assert http.put(path, content=keys).status_code == http.head(path).status_code == 204
        answer = http.post(f"{path}/run", content=request).raise_for_status()
    assert_right(client.decrypt(from_bytes(answer.content, client)), expected, record["tolerance"])
