"""Tells from a setting's name whether its value is a secret."""

from __future__ import annotations

import enum
import functools
import numbers
import re

HINTS = "pass|pwd|secret|key|token|credential|auth|cookie|jwt|signature"
"""A pattern that every name of a secret holds. It rules out most words quickly."""

_SERVICES = (
    "hf|hub|huggingface|github|gh|gitlab|wandb|mlflow|databricks|comet|neptune|kaggle|openai|anthropic|gemini|aws"
    "|azure|slack|telegram|discord"
)
_PASSWORD = r"password|passwd|passphrase|(?:^|_)(?:pwd|secret|(?:db|smtp|user|login|admin|proxy|mysql|redis)_?pass)"
_KEY = (
    r"(?:api|access|secret|private|account|license|encryption|signing|subscription|auth)_?key"
    rf"|(?:^|_)(?:{_SERVICES}|app|master)_?key"
)
_TOKEN = rf"(?:api|auth|access|refresh|bearer|session|security)_?token|(?:^|_)(?:{_SERVICES}|bot|sas)_?token"

_ALWAYS = re.compile(rf"(?:(?:{_PASSWORD}|{_KEY})s?|(?:^|_)(?:credentials?|authorization|auth))(?:_id|_?\d+)?$")
_TEXT_OR_LIST = re.compile(rf"(?:{_TOKEN})s?$|(?:^|_)(?:cookies?|jwt)$")
_SUFFIXED = re.compile(
    rf"(?:{_PASSWORD}|{_KEY}|{_TOKEN})s?[_\d]|^pass$|(?:^|_)(?:auth_header|(?:x_amz|x_goog)_signature)$"
    rf"|(?:^|_)tokens?_(?:{_SERVICES}|read|write|prod|dev)(?:_|$)|^token_?\d+$"
)
# These say something about a secret, and are none: password_file, api_key_env.
_DESCRIPTION = re.compile(
    r"^no_|_(?:file|path|dir|env|var|name|type|url|uri|endpoint|length|len|size|dim|count|ids?|mode|policy|field)$"
)
_LAST_TOKEN = re.compile(r"(?:^|_)token$")
# Tokenizer and model settings end in "token" as well.
_VOCABULARY = re.compile(
    r"(?:^|_)(?:pad|padding|bos|eos|sos|eot|eod|cls|sep|mask|unk|unknown|oov|start|end|stop|blank|special|image|video"
    r"|audio|vision|prefix|suffix|middle|delimiter|separator|newline|placeholder|initializer|class|pool|pooling|first"
    r"|last|next|per|max|min|think|query|target|task|lang|language|predicted)_token$"
)
_NOT_A_TOKEN = re.compile(r"<.*>|\[.*\]|-?\d{1,9}(?:\.\d+)?(?:e-?\d+)?[a-zµ]{0,2}")  # <pad>, [CLS], 512, 3.5ms
_LONGEST = 120  # characters at a name's end that are looked at


class _Holds(enum.Enum):
    """Which values are secret under a name."""

    NONE = enum.auto()
    TEXT = enum.auto()
    TEXT_OR_LIST = enum.auto()
    ALL = enum.auto()


def is_secret(key: str, value: object) -> bool:
    """Whether `value` must be masked under the name `key`, spelled in any way: ``apiKey``, ``--api-key``."""
    holds = _classify(key[-_LONGEST:])
    if holds is _Holds.NONE or value is None or isinstance(value, bool):
        return False
    if holds is _Holds.ALL:
        return True
    if isinstance(value, str):
        return not _NOT_A_TOKEN.fullmatch(value)
    return isinstance(value, bytes) or (holds is _Holds.TEXT_OR_LIST and not isinstance(value, numbers.Number))


def may_be_secret(key: str) -> bool:
    """Whether any value is a secret under the name `key`."""
    return _classify(key[-_LONGEST:]) is not _Holds.NONE


@functools.lru_cache(maxsize=4_096)
def _classify(key: str) -> _Holds:
    if not re.search(HINTS, key.lower()):
        return _Holds.NONE
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", key)
    words = re.sub(r"[\W_]+", "_", words).lower().strip("_")
    if _ALWAYS.search(words) and not words.startswith("no_"):
        return _Holds.ALL
    if _DESCRIPTION.search(words) or _VOCABULARY.search(words):
        return _Holds.NONE
    if _TEXT_OR_LIST.search(words):
        return _Holds.TEXT_OR_LIST
    return _Holds.TEXT if _SUFFIXED.search(words) or _LAST_TOKEN.search(words) else _Holds.NONE
