"""Record a run with MLflow, in a local store unless MLFLOW_TRACKING_URI names another."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import hemm_torch as hemm


@contextmanager
def tracked(experiment: str, directory: Path, name: str | None = None) -> Iterator[str]:
    """A run into which hemm_torch logs by itself. Gives the store's URI; the local store lies in `directory`."""
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    autolog = hemm.mlflow.autolog  # This first import of MLflow switches its telemetry off.
    import mlflow

    directory = directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    chosen_store = os.environ.get("MLFLOW_TRACKING_URI")
    store = chosen_store or f"sqlite:///{directory / 'mlflow.db'}"
    mlflow.set_tracking_uri(store)
    try:
        if existing := mlflow.get_experiment_by_name(experiment):
            experiment_id = existing.experiment_id
        else:
            artifacts = None if chosen_store else (directory / "mlflow-artifacts").as_uri()
            # Without this tag, MLflow's page opens on its view for traces of language models, which shows no runs.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            experiment_id = mlflow.create_experiment(experiment, artifacts, kind)
        with mlflow.start_run(experiment_id=experiment_id, run_name=name):
            autolog()
            yield store
    finally:
        autolog(disable=True)
        mlflow.set_tracking_uri(chosen_store)  # type: ignore[arg-type]


def log_results(
    *, parameters: Mapping[str, object], metrics: Mapping[str, float], artifacts: Iterable[Path] = ()
) -> None:
    """Add what only the script knows to the tracked run. Never pass decrypted values: they can reveal the key."""
    import mlflow

    mlflow.log_params(dict(parameters))
    mlflow.log_metrics(dict(metrics))
    for path in artifacts:
        mlflow.log_artifact(str(path))


def log_run(
    experiment: str,
    directory: Path,
    *,
    parameters: Mapping[str, object],
    metrics: Mapping[str, float],
    artifacts: Iterable[Path],
) -> str:
    """Log a run that is over, as a benchmark's is: MLflow would add to its time and memory. Gives the store's URI."""
    with tracked(experiment, directory) as store:
        log_results(parameters=parameters, metrics=metrics, artifacts=artifacts)
    return store
