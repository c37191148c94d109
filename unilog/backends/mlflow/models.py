"""Makes a logged model and a version in the registry of a `Model`, and an input of a `Dataset`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import urlparse

from unilog.loggables import Dataset, Model
from unilog.util.text import rename, shorten

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import LoggedModel, Run

TOKEN = "unilog.token"
_ALIASED = "unilog.alias"
_SOURCE_TYPES = {"s3": "s3", "http": "http", "https": "http"}


class RunModels:
    """Each step first looks for what an earlier try has done, by the model's token, so any of them can be repeated.

    `check` raises for an address that may not get files.
    """

    def __init__(self, client: MlflowClient, run: Run, check: Callable[[str], None]) -> None:
        self._client = client
        self._run_id: str = run.info.run_id
        self._experiment_id: str = run.info.experiment_id
        self._check = check

    def log(self, name: str, model: Model, step: int) -> str | None:
        """Returns the logged model's id, or None where the client or the server is of MLflow 2, which has none."""
        logged = self._find_or_create(name, model)
        if logged is None:
            return None
        from mlflow.entities import LoggedModelOutput

        client = self._client
        if logged.status != "READY":
            self._check(logged.artifact_location)
            upload = client.log_model_artifacts if model.path.is_dir() else client.log_model_artifact
            upload(logged.model_id, str(model.path))
            client.finalize_logged_model(logged.model_id, "READY")
        outputs = client.get_run(self._run_id).outputs
        if outputs is None or all(one.model_id != logged.model_id for one in outputs.model_outputs):
            client.log_outputs(self._run_id, [LoggedModelOutput(logged.model_id, step)])
        return str(logged.model_id)

    def _find_or_create(self, name: str, model: Model) -> LoggedModel | None:
        from mlflow.exceptions import MlflowException

        if not hasattr(self._client, "search_logged_models"):
            return None
        try:
            found = self._client.search_logged_models([self._experiment_id], f"tags.`{TOKEN}` = '{model.token}'")
        except MlflowException as error:
            if error.error_code == "ENDPOINT_NOT_FOUND" or "error code 404" in str(error):
                return None
            raise
        for logged in found:
            if logged.source_run_id == self._run_id:
                return logged
        name = rename(model.registered_as or name.removeprefix("train/").replace("/", "-"), r"[:.%\"']", 240)
        return self._client.create_logged_model(self._experiment_id, name, self._run_id, {TOKEN: model.token})

    def register(self, model: Model, model_id: str | None, path: str) -> None:
        """`path` is where the model lies among the run's artifacts if it has no id.

        A fork has its parent's models. It adds no second version, and nor does it take the alias back from a later one.
        """
        from mlflow.exceptions import MlflowException

        client, entry = self._client, model.registered_as
        if entry is None:
            return
        try:
            client.create_registered_model(entry)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        if versions := client.search_model_versions(f"name = '{entry}' and tags.`{TOKEN}` = '{model.token}'"):
            version = versions[0]
        elif model_id is None:
            source = f"{client.get_run(self._run_id).info.artifact_uri}/{path}"
            version = client.create_model_version(entry, source, self._run_id, {TOKEN: model.token})
        else:
            source = f"models:/{model_id}"
            version = client.create_model_version(entry, source, self._run_id, {TOKEN: model.token}, model_id=model_id)
        if model.alias is not None and _ALIASED not in version.tags:
            client.set_registered_model_alias(entry, model.alias, version.version)
            client.set_model_version_tag(entry, version.version, _ALIASED, model.alias)

    def add_input(self, name: str, dataset: Dataset) -> None:
        """The series' name is the input's context, and the version its digest. MLflow ignores a repeat."""
        from mlflow import entities

        digest = dataset.version or ""
        if not 0 < len(digest) <= 36:
            digest = hashlib.sha256(f"{dataset.source} {digest}".encode()).hexdigest()[:8]
        scheme = urlparse(dataset.source).scheme
        source_type = _SOURCE_TYPES.get(scheme, scheme if len(scheme) > 1 else "local")
        source = json.dumps({"url" if source_type == "http" else "uri": dataset.source})
        described = entities.Dataset(shorten(dataset.name, 500), digest, source_type[:36], source)
        context = entities.InputTag("mlflow.data.context", shorten(name, 500))
        self._client.log_inputs(self._run_id, [entities.DatasetInput(described, [context])])
