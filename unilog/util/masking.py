"""Finds secrets in hyperparameters, URLs and command lines."""

from __future__ import annotations

import re
from collections.abc import Sequence

MASK = "***"

_SECRET_KEY = re.compile(
    r"(password|passwd|passphrase|(^|_)(pwd|secrets?|credentials?|authorization|auth)|(^|_)(db|smtp|user|login)_pass"
    r"|(api|access|secret|private|account|license|wandb|openai|anthropic)_?keys?)(_id|_\d+)?$"
)
_SECRET_WORD = re.compile(r"(^|_)(password|api_?key|tokens?_(hf|hub|github))(_|$)")  # only where the value is text
_TOKEN_KEY = re.compile(r"(^|_|api|auth|access)token$")
# Tokenizer settings end in "token" as well.
_VOCABULARY_KEY = re.compile(
    r"(^|_)(pad|padding|bos|eos|sos|eot|eod|cls|sep|mask|unk|oov|start|end|stop|blank|special|image|video|audio"
    r"|prefix|suffix|delimiter|placeholder|initializer|class|pool|pooling|first|last|per)_token$"
)
_VOCABULARY_VALUE = re.compile(r"<.*>|\[.*\]")
_URL_PASSWORD = re.compile(r"(://[^/:@\s]{0,256}:)(?!\d+/)[^\s]{1,1024}@|(https?://)[^/:@\s]{1,256}@")
_URL_QUERY = re.compile(r"(?i)([?&;][\w-]{0,40}(?:token|password|pwd|secret|api_?key|signature|sig)=)[^&;\s]+")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]{1,80}=|--[\w.-]{1,80} +(?!--))('[^']*'|"[^"]*"|[^\s,;&)]+)""")
_KNOWN_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|gh[pos]_[A-Za-z0-9]{30,}|sk-[\w-]{32,})")
_HOST_NAME = r"(?:localhost|\[[0-9a-f:]+\]|\d+\.\d+\.\d+\.\d+|[\w.-]+\.[a-z]{2,})"
_SERVER = re.compile(rf"{_HOST_NAME}(?::\d+)?(?:[/?#]|$)", re.IGNORECASE)
_PLAIN_AUTHORITY = re.compile(r"(?:[\w.-]*|\[[0-9a-f:]+\])(?::\d+)?", re.IGNORECASE)
_QUERY = re.compile(r"\?[\w.-]+=")
_WEB_SCHEMES = ("http", "https", "ssh", "git", "docker")  # their paths may hold an "@", as in org/repo@main


def without_credentials(uri: str) -> str:
    """`uri` with no user, password or query. The password may hold ``/``, ``?`` or ``@``, escaped or not."""
    scheme, separator, rest = uri.partition("://")
    return (scheme + separator + rest[_host_start(scheme, rest) :]).partition("?")[0]


def _host_start(scheme: str, rest: str) -> int:
    """Where the host begins in `rest`, which is what follows ``scheme://``. In doubt, more counts as password."""
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    if "@" not in authority and (":" not in authority or scheme.lower() == "file"):
        return 0
    start = authority.rfind("@") + 1
    query = _QUERY.search(rest)
    if query and _PLAIN_AUTHORITY.fullmatch(rest[: query.start()].rpartition("@")[2].partition("/")[0]):
        rest = rest[: query.start()]
    last = rest.rfind("@") + 1
    if scheme.lower().endswith(_WEB_SCHEMES) and _SERVER.match(rest, start) and not _SERVER.match(rest, last):
        return start
    return last


def is_secret(key: str, value: object) -> bool:
    if value is None or isinstance(value, bool):
        return False
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", key)).lower().strip("_")
    if _TOKEN_KEY.search(words):
        vocabulary = _VOCABULARY_KEY.search(words) or _VOCABULARY_VALUE.fullmatch(str(value).strip("'"))
        return isinstance(value, str | bytes) and not vocabulary
    return bool(_SECRET_KEY.search(words) or (isinstance(value, str) and _SECRET_WORD.search(words)))


def mask_text(text: str) -> str:
    text = _URL_PASSWORD.sub(rf"\1\2{MASK}@", text)
    return _KNOWN_TOKEN.sub(MASK, _URL_QUERY.sub(rf"\1{MASK}", text))


def mask_settings(text: str) -> str:
    """Also masks the secrets in ``key=value`` and ``--key value`` within a text."""
    return _ASSIGNMENT.sub(lambda m: m[1] + MASK if is_secret(m[1], m[2]) else m[0], mask_text(text))


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    masked = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        key, equals, value = argument.partition("=")
        if previous.startswith("-") and "=" not in previous and argument[:2] != "--" and is_secret(previous, argument):
            masked.append(MASK)
        elif equals and is_secret(key, value):
            masked.append(f"{key}={MASK}")
        else:
            masked.append(mask_settings(argument))
    return masked
