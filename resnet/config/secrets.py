"""Keeping secrets out of logs, scripts and stored files. A secret travels only in environment variables.

The query of an input's URL may be a signature, so it moves to a variable as soon as it is read, and the variable's name
stands in its place. All other text is filtered on its way out.
"""

import hashlib
import logging
import os
import re

from resnet.errors import UserError

_WORDS = r"SECRET|TOKEN|(?:PG)?PASSWORD|PASS(?:WD|PHRASE)?|CREDENTIALS?|(?:API|ACCESS|ACCOUNT|PRIVATE|(?<=_))KEY"
_NAME = rf"(?:\w*_)?(?:{_WORDS})(?:_\w*)?"
_SHORTEST_SECRET = 6  # Hiding a value such as "1" would garble the message.
_ASSIGNMENT = re.compile(rf"\b{_NAME}=(?!/)\S{{{_SHORTEST_SECRET},}}", re.I)
_OPTION = re.compile(rf"--[\w-]*(?:password|token|secret)['\",\s=]+(?![/-])\S{{{_SHORTEST_SECRET},}}", re.I)
_PROXY_LOGIN = re.compile(r"[\w.-]+:[^\s@]+@[\w.-]+:\d{1,5}/?")  # Proxies are often given without a scheme.
_PREFIX = "RESNET_SECRET_"
_CONCEALED = re.compile(rf"(?<=\?)\$({_PREFIX}[0-9A-F]{{12}})")
# One slash is enough, since that is what is left of a URL that was taken for a path. On the web a lone user's name is
# a token, while in sftp://me@host it is not.
_URL_LOGIN = re.compile(r"((?<=\w):/+(?=[^/@\s:]*:)|\bhttps?:/+)(?:[^/\s?]*|[^/@\s:]+:(?!\d+/)[^\s@]*)@", re.I)
_URL_QUERY = re.compile(rf"((?<=\w):/[^\s?]*\?)(?!\${_PREFIX})\S*[^\s'\":;,.)]")


def is_secret_name(variable: str) -> bool:
    return bool(re.fullmatch(_NAME, variable, re.I))


def without_url_secrets(text: str) -> str:
    """Hide the logins and queries of URLs."""
    return _URL_QUERY.sub(r"\1***", _URL_LOGIN.sub(r"\1***@", text)) if ":/" in text else text


def without_secrets(text: str) -> str:
    """Also hide the values of secret environment variables, but for those that only name a file."""
    for name, value in list(os.environ.items()):
        is_shown = len(value) >= _SHORTEST_SECRET and value in text
        if is_shown and is_secret_name(name) and not (value.startswith("/") and os.path.exists(value)):  # noqa: PTH110
            text = text.replace(value, "***")
    return without_url_secrets(text)


def holds_secret(text: str) -> bool:
    """This is for flags and variables, where `HF_TOKEN=...` counts as well."""
    is_given = _ASSIGNMENT.search(text) or _OPTION.search(text) or _PROXY_LOGIN.fullmatch(text)
    return bool(is_given) or without_secrets(text) != text


def conceal(source: str) -> str:
    """Move a URL's query to an environment variable. The same query always gets the same name, so caches still work."""
    address, _, query = source.partition("?")
    if "://" not in address or address.startswith("file://") or not query or concealed_in(source):
        return source
    name = _PREFIX + hashlib.sha256(os.fsencode(query)).hexdigest()[:12].upper()
    os.environ[name] = query
    return f"{address}?${name}"


def concealed_in(text: str) -> list[str]:
    """Name the variables that `reveal` needs."""
    return _CONCEALED.findall(text)


def reveal(source: str) -> str:
    for name in concealed_in(source):
        if name not in os.environ:
            raise UserError(f"the query of {source} did not reach this process; submit the recipe again")
    return _CONCEALED.sub(lambda found: os.environ[found[1]], source)


class WithoutSecrets(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_secrets(super().format(record))
