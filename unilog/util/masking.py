"""Masks secrets in any text: URIs, command lines, JSON, YAML, headers, reprs and source code.

The work grows linearly with the text. To keep it so, a pattern may scan far only over text that is then skipped,
and whatever decides that a value stays looks at a bounded stretch.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from unilog.util.secret_names import HINTS, is_secret, may_be_secret

__all__ = ["MASK", "is_secret", "mask_arguments", "mask_text", "without_credentials"]

MASK = "***"
_NEAR = 200  # characters


def mask_text(text: str) -> str:
    """`text` with every secret that its form or its name gives away replaced by ``***``."""
    text = _KNOWN_FORM.sub(MASK, text)
    text = _AFTER_MARKER.sub(rf"\1{MASK}", text)
    if "@" in text or "%40" in text:
        text = _URI.sub(_mask_uri, _ODD_URI.sub(lambda match: match[match.lastindex or 0] + MASK, text))
    text = _COMMAND.sub(_mask_command, text)
    return _mask_named(text)


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line, or any list of words, with its secrets masked."""
    masked = []
    name = ""
    for argument in _without_passwords(arguments):
        key, equals, value = argument.partition("=")
        if _follows_as_secret(name, argument):
            masked.append(MASK)
            if name.startswith("-") and name.endswith("s"):  # --api-keys takes several
                continue
        elif equals and _ARGUMENT_NAME.fullmatch(key) and _is_secret_word(key, value):
            masked.append(f"{key}={MASK}")
        else:
            masked.append(mask_text(argument))
        name = argument if _ARGUMENT_NAME.fullmatch(argument) else ""
    return masked


def without_credentials(uri: str) -> str:
    """`uri` with no user, password or query. The password may hold ``/``, ``?`` or ``@``, escaped or not."""
    scheme, separator, rest = uri.partition("://")
    return (scheme + separator + rest[_host_start(scheme, rest) :]).partition("?")[0]


# Secrets that their form gives away

_KNOWN_FORM = re.compile(
    r"""(?<![\w-])(?:
        hf_[A-Za-z0-9]{30,} | gh[opsur]_[A-Za-z0-9]{30,} | (?:github_pat|wandb_v1)_\w{30,} | dapi[0-9a-f]{32}
        | (?:sk-|AIza)[\w-]{32,} | (?:glpat|xox[abprs])-[\w-]{20,} | eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*
    )""",
    re.VERBOSE,
)
_AFTER_MARKER = re.compile(
    r"""(
        -----BEGIN[A-Z ]{1,20}PRIVATE\ KEY(?:\ BLOCK)?-----
        | \b[Bb]earer\ (?=[\w.~+/=-]{0,40}\d)(?=[\w.~+/=-]{8})
        | hooks\.slack\.com/services/ | discord\.com/api/webhooks/ | api\.telegram\.org/bot
        | [?&](?:sig|signature|Signature)= | [?&]key=(?=[\w-]{20}) | \blogin\((?:key=)?["'](?=\w{20})
        | (?<![\w.:/@-])[\w.-]+:(?=[^\s/:@]{1,200}@(?:tcp\(|[\w.-]{1,200}:\d))
    )(?:
        (?<=-----)(?:[^-]|-(?!----))+ | (?<=:)[^@]+ | [\w.~+/=%:-]+
    )""",
    re.VERBOSE,
)

# URIs

_URI = re.compile(  # ends at a space, at the next URI, or at a quote that ends a JSON string
    r"""(?<![A-Za-z0-9])([A-Za-z0-9]+)://((?:(?![A-Za-z0-9]{1,20}://|["'][\]}]{0,8}[,:][\[{\\]{0,8}["'])\S)+)"""
)
_ODD_URI = re.compile(  # the beginning of an address, and then its password
    r"""(?ix)
    (%3A%2F%2F(?:(?!%2F|%3A)[\w.%+-]){0,100}%3A) [\w.%+~!*()-]{1,200}(?=%40)  # within a URI's query
    | (:\\{1,4}/\\{1,4}/[^\s:/\\"]{0,100}:) [^\s"]{1,200}(?=@)  # with JSON's escaped slashes
    | (oracle:(?:thin|oci):\w{1,100}/) [^\s@]{1,200}(?=@)
    | (://[\w.-]{1,100}:(?!\d{1,5}(?!\w))) [^\s@/"']{1,100}(?:[ ][^\s@/"']{1,100}){1,8}(?=@\w)  # with spaces
    | ((?<![\w.:/@-])[\w.-]{1,100}:) [^\s/:@]{1,200}(?=@(?!sha\d)[a-z][\w.-]{0,200}/\w)  # with no scheme
    """
)
_HOST_NAME = r"(?:localhost|\[[0-9a-f:]+\]|\d+\.\d+\.\d+\.\d+|[\w.-]+\.[a-z]{2,})"
_SERVER = re.compile(rf"{_HOST_NAME}(?::\d+)?(?![\w.:@-])", re.IGNORECASE)
_PLAIN_AUTHORITY = re.compile(r"(?:[\w.-]*|\[[0-9a-f:]+\])(?::\d+)?", re.IGNORECASE)
_QUERY = re.compile(r"\?[\w.-]+=")
_WEB_SCHEMES = ("http", "https", "ssh", "git", "docker")  # their paths may hold an "@", as in org/repo@main


def _mask_uri(match: re.Match[str]) -> str:
    scheme, rest = match.groups()
    start = _host_start(scheme, rest)
    if not start:
        return match[0]
    user, _, password = rest[: start - 1].partition(":")
    if password and password != "x-oauth-basic":
        return f"{scheme}://{user}:{MASK}@{rest[start:]}"
    is_token = scheme.lower() in ("http", "https")  # elsewhere a lone user is a name, as in ssh://git@host
    return f"{scheme}://{MASK}@{rest[start:]}" if is_token else match[0]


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


# Secrets that only their program gives away: to one, -p is a password, and to the next a port

_APART = r"(?:\s+|=)"
_PASSWORD_OPTIONS = {  # each ends where the password begins
    r"mysql\w{0,10}|mariadb[\w-]{0,10}|7z[ar]?|(?:un)?rar": r"-p",
    r"sshpass": r"-p\s*",
    r"(?:docker|podman|buildah|skopeo|oras|oc|az|registry)\s+login|twine|mongo\w{0,10}|cqlsh": rf"-p{_APART}?",
    r"redis-cli|valkey-cli": r"-a\s+",
    r"sqlcmd|bcp|(?:un)?zip|mosquitto_[ps]ub|ipmitool": r"-P\s*",
    r"ldap(?:search|add|modify|delete|whoami)": r"-w\s*",
    r"openssl": r"-(?:k|passin|passout)\s+",
    r"curl": rf"(?:-[A-Za-z]{{0,5}}[uU]\s*|--(?:proxy-)?user{_APART})[^\s:'\"]{{0,100}}:",
    r"smbclient|rpcclient|lftp": rf"(?:-[uU]\s*|--user{_APART})[^\s%,'\"]{{1,100}}[%,]",
    r"sqlplus|expdp|impdp": r"\w{1,100}/(?=[^\s/]+(?:\s|$))",
}
_PROGRAMS = [re.compile(rf"(?<![\w.-])((?:{program})(?:\.exe)?)(?=\s)") for program in _PASSWORD_OPTIONS]
_COMMAND = re.compile(  # ends with its line, unless that is continued, or at the next command
    rf"""(?<![\w.-])(?:{"|".join(_PASSWORD_OPTIONS)})(?:\.exe)?[ \t](?:\\\n|(?![;|&]+\s)[^\n])*"""
)
_PASSWORDS = [
    re.compile(rf"""(\s{option})(?!\$[A-Z_{{]|\s)(?:'[^'\n]*'|"[^"\n]*"|[^\s'"](?:(?!["'][,\]}})]|["']$)\S)*)""")
    for option in _PASSWORD_OPTIONS.values()
]


def _mask_command(match: re.Match[str]) -> str:
    """A command with the password after each program's name masked. One may run another, as sshpass does."""
    command = match[0]
    for program, password in zip(_PROGRAMS, _PASSWORDS, strict=True):
        pieces = program.split(command)
        pieces[2::2] = [password.sub(rf"\1{MASK}", arguments, count=1) for arguments in pieces[2::2]]
        command = "".join(pieces)
    return command


def _without_passwords(arguments: Sequence[str]) -> list[str]:
    """As `_mask_command`, for a command that is split into words. Each word stays one while it is searched."""
    words = [re.sub(r"""[\s'";|&]""", "_", argument) or "_" for argument in arguments]
    masked = _COMMAND.sub(_mask_command, " ".join(words)).split()
    return [given if word == new else new for given, word, new in zip(arguments, words, masked, strict=True)]


# Secrets that their name gives away

_ARGUMENT_NAME = re.compile(r"[\w.+~/@\[\]-]{1,200}")
_NAME = re.compile(  # may follow a spelled-out line break, and may be two words, as "API key" is
    r"(?:\\[nrt]|(?<![\w.-]))((?:(?:api|secret|access|private) (?=key))?"
    rf"(?=[\w.-]*?(?:{HINTS}|login|-u))[\w.-]+)",
    re.IGNORECASE,
)
_TAKES_USER = frozenset({"-u", "--user", "--proxy-user"})  # curl -u name:password
_TAKES_KEY = frozenset({"login", "--relogin"})  # wandb login KEY
_LINK = re.compile(  # what stands between a name and its value
    r"""(?P<quote>\\{0,7}["'])?(?:
        (?P<entry> ,?[\s+]{1,80} (?P=quote)?value(?P=quote)? [ ]?[:=][ ]? )    # name: API_KEY, value: ...
        | (?P<equals> (?:(?<=["'])\]|:[ ]?(?:str|Optional\[str\]|str[ ]\|[ ]None))?
            [ \t]{0,80} (?::=|=>|=(?!=)) [ \t]{0,80} )
        | (?P<colon> [ \t]{0,80} :(?!:|//) [ \t]{0,80} )
        | (?P<comma> (?(quote) ,\s{0,80} (?:default=)? (?=\\{0,7}["']) | (?!) ) )
        | (?P<tag> >(?=[^<\n]{1,200}</) )
        | (?P<space> (?(quote) (?!) | [ \t][ \t.|│]{0,80} (?:\\\n[ \t]{0,80})? ) )
    )""",
    re.VERBOSE,
)
_LINE_START = re.compile(r"(?:^|\n|\\n)[ \t+>#-]{0,100}(?:export )?[\"']?\Z")
_SCHEME = re.compile(r"(?i:bearer|basic|token|apikey|negotiate) +(?=[^\s=:])")
_OPENING_QUOTE = re.compile(r"""(?:Secret\w{0,20}\()?[bfru]?(\\{0,7})("{3}|'{3}|["'])""")  # also SecretStr(b'
_WORD = re.compile(  # punctuation belongs to a word unless it ends the word or begins the next setting
    r"""(?: [^\s,;&'"`\\)\]}] | [,;&](?![\w.-]{1,40}[=:]|[\s"']|$) | [)\]}'"`]{1,4}(?=[\w!@\#$%^*+~]) | \\(?![nr"'\\])
    )+""",
    re.VERBOSE,
)
_REST_OF_LINE = re.compile(r"""(?:(?![,;]?[ \t]{1,8}(?:\#|[\w.-]{1,40}(?:=|:\s))|\\n|["',]{1,2}(?:\n|$))[^\r\n])+""")
_HEADER = re.compile(r"""(?:[^\r\n"'\\]|(?<==)"[^"\n]{0,200}")+""")
_BLOCK = re.compile(r"(?:[|>][+-]?)?[ \t]{0,80}(?=\r?\n)")
_NEXT_LINE = re.compile(r"\r?\n(?:[+-](?= ))?([ \t]*)([^\r\n]*)")
_IN_BRACKETS = re.compile(r""""(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|[\[\](){}]""")
_NO_VALUE = re.compile(r"(?i:none|null|nil|true|false|~|\?\?\?|str|\$\{.*|\$[A-Z_]+)|")
_CODE = re.compile(  # says where a secret comes from, or what type it has
    r"(?:os|self|args|kwargs|cfg|config)\.[a-z_]|(?<== )[a-z_][a-z_.]{0,80}[(\[]"
    r"|(?:token|api_key)[,)]|bool \||Optional\["
)
_PROSE = re.compile(r"[A-Za-z][a-z]{0,14} (?![\w.-]{1,40}[=:])[A-Za-z]")
_RANDOM = re.compile(r"(?=\D*\d)(?=[^A-Za-z]*[A-Za-z])[\w+=!@#$%^&*~-][\w+/=!@#$%^&*~-]{6,}")


def _is_secret_word(name: str, word: str) -> bool:
    return not _NO_VALUE.fullmatch(word) and is_secret(name, word)


def _follows_as_secret(name: str, word: str) -> bool:
    """Whether `word` is a secret, where only a space links it to `name`. Most such pairs are prose."""
    if name in _TAKES_USER:
        return bool(re.match(r"[\w.@-]+:(?!\d+$|/)\S", word))
    if name in _TAKES_KEY:
        return len(word) >= 32 and bool(_RANDOM.fullmatch(word))
    if word.startswith("--") or not _is_secret_word(name, word):
        return False
    is_option = name.startswith("-") or "." in name.strip(".")
    return is_option or bool(_RANDOM.fullmatch(word))


def _mask_named(text: str) -> str:
    pieces = []
    done = 0
    for name in _NAME.finditer(text):
        if name.start() < done or not (may_be_secret(name[1]) or name[1] in _TAKES_USER or name[1] in _TAKES_KEY):
            continue
        link = _LINK.match(text, name.end())
        secret = link and _find_secret(text, name, link)
        if link and secret:
            is_bare = secret.start == link.end() and link["colon"]
            quote = (link["quote"] or "") if is_bare else ""  # JSON stays JSON
            pieces += [text[done : secret.start], quote, MASK, quote]
            done = secret.stop
    return "".join([*pieces, text[done:]])


def _find_secret(text: str, name: re.Match[str], link: re.Match[str]) -> range | None:
    """Where the value that follows `name` and `link` lies, if it is a secret."""
    if not link["space"] and not may_be_secret(name[1]):
        return None
    start = link.end()
    before = text[max(name.start(1) - _NEAR, 0) : name.start(1)]
    if link["comma"] and not (name[1].startswith("-") or "." in name[1] or re.search(r"[(\[]\s*\\*[\"']\Z", before)):
        return None  # one of a list of names
    if opening := _OPENING_QUOTE.match(text, start):
        return _quoted_secret(text, name[1], link, opening)
    if link["tag"]:
        end = text.index("</", start)
        return range(start, end) if _is_secret_word(name[1], text[start:end]) else None
    if link["colon"] and (block := _BLOCK.match(text, start)):
        return _indented_block(text, name[1], before, block)
    if text.startswith(("[", "{", "("), start) and not link["space"] and is_secret(name[1], []):
        return range(start, _closing_bracket(text, start))
    return _bare_secret(text, name[1], link, starts_line=bool(_LINE_START.search(before)))


def _quoted_secret(text: str, name: str, link: re.Match[str], opening: re.Match[str]) -> range | None:
    start = opening.end()
    near = text[start : start + _NEAR].partition(opening[1] + opening[2])[0]
    is_secret_here = _follows_as_secret if link["space"] else _is_secret_word
    if not is_secret_here(name, near) or (link["comma"] and near.startswith("--")):
        return None
    escapes, quote = opening.groups()
    if escapes:  # a text within a text: its own escaped quotes have more backslashes
        inside = rf"(?:[^\\\n]|(?!{re.escape(escapes)}{quote})\\+.)*"
    elif len(quote) == 3:
        inside = rf"(?s:(?!{quote}).)*"
    else:
        doubled = r"""\\?'"'"'|''|""" if quote == "'" else ""  # how a shell and YAML escape it
        inside = rf"(?:{doubled}[^\\\n{quote}]|\\.)*"
    return _matched(re.compile(inside), text, start)


def _bare_secret(text: str, name: str, link: re.Match[str], starts_line: bool) -> range | None:
    start = link.end()
    if scheme := _SCHEME.match(text, start):
        return None if link["space"] else _matched(_WORD, text, scheme.end())
    word = _WORD.match(text, start, start + _NEAR)
    is_secret_here = _follows_as_secret if link["space"] else _is_secret_word
    if not word or _CODE.match(text, start) or not is_secret_here(name, _with_bracket(text, word)):
        return None
    if link["colon"] and not starts_line and _PROSE.match(text, start):
        return None  # "Invalid password: try again"
    if link["colon"] and name.lower().endswith(("cookie", "authorization")):
        return _matched(_HEADER, text, start)
    has_line = starts_line and link[0].endswith((" ", "\t")) and not link["space"]
    return _matched(_REST_OF_LINE if has_line else _WORD, text, start)


def _with_bracket(text: str, word: re.Match[str]) -> str:
    return word[0] + "]" if word[0].startswith("[") and text.startswith("]", word.end()) else word[0]


def _matched(pattern: re.Pattern[str], text: str, start: int) -> range | None:
    found = pattern.match(text, start)
    return range(*found.span()) if found else None


def _indented_block(text: str, name: str, before: str, block: re.Match[str]) -> range | None:
    """The lines that belong to a YAML key: those indented further, and the items of its list."""
    if not _LINE_START.search(before) or not (block[0].strip() or is_secret(name, [])):
        return None
    indent = len(re.sub(r"^[+-](?= {2})", "", before.rpartition("\n")[2]))
    start = None
    end = block.end()
    while line := _NEXT_LINE.match(text, end):
        if len(line[1]) <= indent and not text.startswith("- ", line.start() + 1 + indent):
            break
        start = start or line.start(2)
        end = line.end()
    return range(start, end) if start else None


def _closing_bracket(text: str, start: int) -> int:
    depth = 0
    for part in _IN_BRACKETS.finditer(text, start):
        depth += (part[0] in "[({") - (part[0] in "])}")
        if not depth:
            return part.end()
    return len(text)
