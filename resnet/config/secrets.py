"""Telling secrets from other text, so that they stay out of logs and saved settings."""

import os
import re

_SECRET_NAME = re.compile(r"(^|_)(SECRET|TOKEN|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY)(_|$)", re.I)
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s:]*:[^/\s]*@")
_SHORTEST_SECRET = 6  # hiding a value such as "1" would garble the message


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def without_secrets(text: str) -> str:
    """Hide passwords in URLs, and the values of secret environment variables."""
    for name, value in os.environ.items():
        if is_secret_name(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return _URL_PASSWORD.sub("***@", text)
