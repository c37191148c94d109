"""The user's W&B settings and login, and what the service says. The SDK would prompt, or retry in silence."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unilog.backends.errors import CredentialsError
from unilog.backends.wandb.rows import START, LastRow
from unilog.backends.wandb.settings import Found, Settings, find, stored_key
from unilog.util.masking import without_credentials

LOGIN_ADVICE = "check WANDB_API_KEY, or run: wandb login --relogin"

_VIEWER = "query Viewer { viewer { id } }"
_TEAMS = "query Viewer { viewer { id entity username teams { edges { node { name } } } } }"
# A part of what the SDK itself asks before it resumes a run.
_RUN = """query RunResumeStatus($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) {
    bucket(name: $name, missingOk: true) {
      id displayName notes group summaryMetrics historyLineCount historyTail tags
    }
  }
}"""

_RELABEL = """mutation UpsertBucket($id: String, $displayName: String, $tags: [String!]) {
  upsertBucket(input: {id: $id, displayName: $displayName, tags: $tags}) { bucket { id } }
}"""


class CannotAskError(Exception):
    """Only the SDK knows how to get through to this service."""

    def __init__(self, may_pass: bool = False) -> None:
        super().__init__("W&B has refused a request")
        self.may_pass = may_pass


@dataclass(frozen=True)
class RemoteRun:
    """A run as W&B has it."""

    rows: int = 0
    last_row: LastRow = field(default_factory=LastRow)
    start_time: float | None = None  # of the unilog run that writes there
    tags: tuple[str, ...] = ()
    name: str | None = None
    notes: str | None = None
    group: str | None = None
    storage_id: str = ""


@dataclass(frozen=True, repr=False)
class Account:
    """The settings for one backend, with the key that the SDK would use."""

    found: Found
    key: str | None

    @classmethod
    def load(cls, options: Mapping[str, Any]) -> Account:
        """The settings that `wandb.init(**options)` would have. Raises `ValueError` for any that it would refuse."""
        found = find(options)
        return cls(found, found.settings.api_key or stored_key(found.settings.base_url))

    @property
    def settings(self) -> Settings:
        return self.found.settings

    @property
    def logged_in(self) -> bool:
        return bool(self.key or self.settings.identity_token_file)

    @property
    def lacks_key(self) -> bool:
        """Whether a run that was meant to be online has to be offline."""
        return self.settings.mode == "online" and not self.logged_in

    @property
    def mode(self) -> str:
        """The SDK's mode, as it will be."""
        return "offline" if self.lacks_key else str(self.settings.mode)

    @property
    def online(self) -> bool:
        """Whether runs go to the service."""
        return self.mode not in ("offline", "dryrun", "disabled")

    def check(self, strictly: bool = False) -> None:
        """Raise if the service is down or refuses the key. `strictly`, also if it calls the request a bad one."""
        try:
            self._ask(_VIEWER, {})
        except CannotAskError as error:
            if strictly and error.may_pass:
                raise ConnectionError(str(error)) from None

    def check_entity(self, entity: str | None) -> None:
        """Raise unless the key is somebody's, and they may log to `entity`. It can raise `CannotAskError`."""
        viewer = self._ask(_TEAMS, {}).get("viewer")
        if not viewer:
            raise CredentialsError(LOGIN_ADVICE)
        teams = [edge["node"]["name"] for edge in (viewer.get("teams") or {}).get("edges", ())]
        if entity and teams and entity not in (*teams, viewer.get("entity"), viewer.get("username")):
            raise CredentialsError(f"the key is no member's of {entity!r}. Its teams are: {', '.join(teams)}")

    def check_through_sdk(self) -> None:
        """For a service that only the SDK can reach."""
        import wandb

        if not wandb.Api({"base_url": self.settings.base_url}, timeout=20, api_key=self.key).viewer:
            raise CredentialsError(LOGIN_ADVICE)

    def relabel(self, run: RemoteRun, name: str, tags: Sequence[str]) -> None:
        """Rename a run and replace its tags, without opening it."""
        self._ask(_RELABEL, {"id": run.storage_id, "displayName": name, "tags": tags})

    def look_up(self, entity: str | None, project: str, id: str) -> RemoteRun | None:
        """The run of that id, if there is one. Raises as `check` does, or `CannotAskError`."""
        data = self._ask(_RUN, {"entity": entity, "project": project, "name": id})
        bucket = (data.get("model") or {}).get("bucket")
        if not bucket:
            return None
        summary = json.loads(bucket.get("summaryMetrics") or "{}")
        tail = json.loads(bucket.get("historyTail") or "[]")
        rows = bucket.get("historyLineCount") or 0
        last_row = LastRow.of(json.loads(tail[-1])) if tail else LastRow()
        if rows and last_row == LastRow():  # the last row is the user's; the summary can be a little ahead of the rows
            last_row = LastRow.of(summary)
        name, notes, group = (bucket.get(field) or None for field in ("displayName", "notes", "group"))
        tags = tuple(bucket.get("tags") or ())
        return RemoteRun(rows, last_row, summary.get(START) or None, tags, name, notes, group, bucket["id"])

    def _ask(self, query: str, variables: Mapping[str, object]) -> dict[str, Any]:
        import ssl
        import urllib.error
        import urllib.request

        settings = self.settings
        has_user = without_credentials(settings.base_url) != settings.base_url  # urllib takes it for the host's name
        if not self.key or has_user or settings.https_proxy or settings.http_proxy:
            raise CannotAskError
        headers = {
            "Content-Type": "application/json",
            "Authorization": f"Basic {base64.b64encode(f'api:{self.key}'.encode()).decode()}",
            **(extra if isinstance(extra := settings.x_extra_http_headers or {}, dict) else json.loads(extra)),
        }
        body = json.dumps({"query": query, "variables": variables}).encode()
        try:
            request = urllib.request.Request(f"{settings.base_url}/graphql", body, headers)
            with urllib.request.urlopen(request, timeout=10) as response:
                answer = json.load(response)
        except urllib.error.HTTPError as error:
            if error.code == 401:
                raise CredentialsError(LOGIN_ADVICE) from None
            if error.code in (408, 429) or error.code >= 500:
                raise
            raise CannotAskError(may_pass=error.code == 400) from None
        except urllib.error.URLError as error:
            if isinstance(error.reason, ssl.SSLCertVerificationError):  # the SDK has its own trust store
                raise CannotAskError from None
            raise
        except ValueError:  # a gateway's page, or a header that this client will not send
            raise CannotAskError from None
        if answer.get("errors"):
            raise CannotAskError
        return dict(answer.get("data") or {})
