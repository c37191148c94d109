"""Whether there is a W&B key, and whether the service answers to it. The SDK would prompt, or retry in silence."""

from __future__ import annotations

import base64
import netrc
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from unilog.backends.errors import CredentialsError


def api_key(settings: Any) -> str | None:
    if key := settings.api_key or os.environ.get("WANDB_API_KEY"):
        return str(key)
    url = urlsplit(settings.base_url)
    for path in [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]:
        with suppress(OSError, netrc.NetrcParseError):
            hosts = netrc.netrc(Path(path).expanduser()).hosts
            if found := hosts.get(url.netloc) or hosts.get(url.hostname or ""):
                return found[2]
    return None


def has_credentials(settings: Any) -> bool:
    return bool(api_key(settings) or settings.identity_token_file)


def check(settings: Any) -> None:
    """Raise if the service is down or refuses the key."""
    import ssl
    import urllib.error
    import urllib.request

    key = api_key(settings)
    if not key or settings.https_proxy or settings.http_proxy or settings.x_extra_http_headers:
        return  # only the SDK knows how to get through
    headers = {
        "Content-Type": "application/json",
        "Authorization": f"Basic {base64.b64encode(f'api:{key}'.encode()).decode()}",
    }
    query = b'{"operationName": "Viewer", "query": "query Viewer { viewer { id } }", "variables": {}}'
    try:
        urllib.request.urlopen(
            urllib.request.Request(f"{settings.base_url}/graphql", query, headers), timeout=5
        ).close()
    except urllib.error.HTTPError as error:
        if error.code == 401:
            raise CredentialsError("check WANDB_API_KEY, or run: wandb login --relogin") from error
        if error.code == 429 or error.code >= 500:
            raise
    except urllib.error.URLError as error:
        if not isinstance(error.reason, ssl.SSLCertVerificationError):  # the SDK has its own trust store
            raise
