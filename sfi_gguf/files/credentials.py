"""Private keys and credentials files, which are read only if the user names them."""

import re
from pathlib import PurePath

_NAMES = re.compile(
    r"""
    (?!.*(example|sample|template))
    ( (.*[-_.\ ])? (credentials?|secrets?|passwords?|accesskeys)
      (\.(json|ya?ml|toml|ini|cfg|conf|csv|txt|xml|properties))?
    | client_secret.*\.json | (token|auth)\.json | _?netrc | pgpass(\.conf)? | htpasswd | kubeconfig
    | .*\.(env|p12|pfx|jks|keystore|kdbx|tfstate(\.backup)?)
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# Each needs the secret itself, so a program or a manual that only speaks of one is read.
_CONTENTS = [
    re.compile(r"PRIVATE KEY(?: BLOCK)?-----[^\0]{0,200}?[A-Za-z0-9+/]{60}"),
    re.compile(r"PuTTY-User-Key-File-\d: \w"),
    re.compile(r"AGE-SECRET-KEY-1[A-Z0-9]{58}"),
    re.compile(r"client-key-data: *[A-Za-z0-9+/]{60}"),
    re.compile(r"aws_secret_access_key *= *(?!\S*EXAMPLE)[A-Za-z0-9+/]{40}"),
]


def is_named_so(path: str) -> bool:
    return bool(_NAMES.fullmatch(PurePath(path).name))


def are_in(text: str) -> bool:
    return any(pattern.search(text) for pattern in _CONTENTS)
