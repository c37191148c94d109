"""What surrounds each call to MLflow: its workspace and time limit, and its errors as delivery understands them."""

from __future__ import annotations

import functools
import importlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from unilog.backends.errors import CredentialsError, PermanentError, QuotaError
from unilog.util.notices import describe

_CREDENTIALS = ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED")
_QUOTAS = ("QUOTA_EXCEEDED", "RESOURCE_LIMIT_EXCEEDED")
_REFUSALS = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")
_DELETED = re.compile(r"The (run|experiment) \S+ must be in (the )?'active'|non-active experiment")
_UNUSABLE_STORE = re.compile(r"unsupported URI|MLFLOW_ALLOW_FILE_STORE|out-of-date database schema")
_UNUSABLE_FILES = (ImportError, PermissionError, NotADirectoryError, FileExistsError)

_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# MLflow's own retries can block one call for twenty minutes, and delivery has its own.
_DEFAULTS = {_TIMEOUT: 20, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0, "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": True}
_UPLOAD_SECONDS = 120
_SLOWEST_STORE = 1_000_000  # bytes a second. A server answers only once it has passed the whole file on
_defaults: ContextVar[Mapping[str, object] | None] = ContextVar("MLflow's defaults on this thread", default=None)


class MissingError(PermanentError):
    """MLflow has no such run or experiment."""


@contextmanager
def calling(workspace: str | None, upload: int | None = None) -> Iterator[None]:
    """Around calls to MLflow, which `upload` at most so many bytes. Other threads keep MLflow's own settings."""
    with ExitStack() as stack:
        stack.enter_context(translated())
        importlib.import_module("mlflow")  # before any part of it, as another thread may be importing it
        _consult_defaults()
        patience = {} if upload is None else {_TIMEOUT: _UPLOAD_SECONDS + upload // _SLOWEST_STORE}
        stack.callback(_defaults.reset, _defaults.set(_DEFAULTS | patience))
        if (workspace or "") != os.environ.get("MLFLOW_WORKSPACE", "").strip():
            context = importlib.import_module("mlflow.utils.workspace_context")
            stack.enter_context(context.ServerWorkspaceContext(workspace or "default"))
        yield


@functools.cache
def _consult_defaults() -> None:
    """MLflow takes these settings only from variables of the whole process. Have it ask us where they are unset."""
    from mlflow import environment_variables

    def get(name: str) -> object:
        variable = getattr(environment_variables, name)
        ours = _defaults.get()
        return type(variable).get(variable) if ours is None or name in os.environ else ours[name]

    for name in _DEFAULTS.keys() & vars(environment_variables):  # MLflow 2 lacks one
        getattr(environment_variables, name).get = functools.partial(get, name)


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (meaning := _meaning(error)) is None:
            raise
        raise meaning from error


def _meaning(error: Exception) -> Exception | None:
    text = " ".join(str(error).split())
    code = getattr(error, "error_code", None)
    answered = re.search(r"failed with error code (\d+)", text)
    status = int(answered[1]) if answered else getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403) or code in _CREDENTIALS:
        return CredentialsError(f"check MLFLOW_TRACKING_USERNAME, _PASSWORD or _TOKEN ({describe(error)})")
    if code == "RESOURCE_DOES_NOT_EXIST":
        return MissingError(f"the run or its experiment was deleted, or its id is wrong ({describe(error)})")
    if code in _QUOTAS:
        return QuotaError(describe(error))
    if deleted := _DELETED.search(text):
        if deleted[1] == "run":
            return PermanentError("the run was deleted in MLflow, alone or with its experiment")
        return PermanentError("its experiment was deleted. Restore it in MLflow, or choose another with experiment=")
    if isinstance(error, ImportError) or _UNUSABLE_STORE.search(text):
        return PermanentError(describe(error))
    if status in (400, 413) or code in _REFUSALS:
        return ValueError(text)
    return None


@contextmanager
def artifact_store() -> Iterator[None]:
    """Files that a store cannot take from this machine stay due, for a later `unilog sync`."""
    try:
        with translated():
            yield
    except Exception as error:
        if isinstance(error, (QuotaError, *_UNUSABLE_FILES)) or re.match(r"\w+Credentials", type(error).__name__):
            raise PermanentError(describe(error)) from error
        raise
