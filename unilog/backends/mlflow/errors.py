"""Raises MLflow's errors as delivery understands them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from unilog.backends.errors import CredentialsError, PermanentError, QuotaError
from unilog.util.notices import describe

_CREDENTIALS = ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED")
_QUOTAS = ("QUOTA_EXCEEDED", "RESOURCE_LIMIT_EXCEEDED")
_REFUSALS = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")
_DELETED = re.compile(r"The (run|experiment) \S+ must be in (the )?'active'|non-active experiment")
_UNUSABLE_STORE = re.compile(r"unsupported URI|MLFLOW_ALLOW_FILE_STORE|out-of-date database schema")
_UNUSABLE_FILES = (ImportError, PermissionError, NotADirectoryError, FileExistsError)


class MissingError(PermanentError):
    """MLflow has no such run or experiment."""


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
