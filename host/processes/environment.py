"""The environment of the processes that Retinue starts, which has no secret that was not passed by name."""

import os
import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from retinue.transcript.secrets import Secrets

_PROVIDER_PREFIXES = ("OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_")
_SECRET_NAME = re.compile(
    r"(TOKENS?|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY|ACCESSKEY|PRIVATEKEY|_PWD)(_|\d|\Z)"
    r"|(\A|_)(KEYS?|PASS|PAT|AUTH|AUTHORIZATION|BEARER|JWT|COOKIE|DSN|WEBHOOK|CREDS|CONNECTION_STRING)(_|\Z)"
    r"|\A(BW|OP)_SESSION"
)
_NO_SECRET_NAME = re.compile(r"GIT_CONFIG_KEY_\d+|\w*(MAX|NUM)_\w*TOKENS")
_SECRET_VALUE = re.compile(
    r"://[^/\s:]*:[^\s@]+@|https?://[^/\s:@]{20,}@|PRIVATE KEY-----|authorization: "
    r"|(\A|[?&;\s])\w{0,20}(password|pwd|token|secret|api_?key|accountkey)=\S",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 12  # a shorter value is more likely a setting, and would match ordinary text
# Git sets these for a hook. Inherited, they would point every git command at the hook's repository.
_GIT_LOCATIONS = re.compile(
    r"GIT_(ALTERNATE_OBJECT_DIRECTORIES|COMMON_DIR|CONFIG|CONFIG_PARAMETERS|DIR|GRAFT_FILE|IMPLICIT_WORK_TREE"
    r"|INDEX_FILE|INTERNAL_SUPER_PREFIX|NAMESPACE|OBJECT_DIRECTORY|PREFIX|QUARANTINE_PATH|SHALLOW_FILE|WORK_TREE)"
)


def looks_secret(name: str, value: str) -> bool:
    name = name.upper().replace("-", "_")
    return bool(
        _SECRET_VALUE.search(value) or (_SECRET_NAME.search(name) and not _NO_SECRET_NAME.fullmatch(name))
    )


def environment(passed: Collection[str] = ()) -> dict[str, str]:
    kept = {
        name: value for name, value in os.environ.items() if name in passed or not _is_withheld(name, value)
    }
    if any(name.startswith("GIT_CONFIG_VALUE_") for name in os.environ.keys() - kept.keys()):
        kept.pop("GIT_CONFIG_COUNT", None)  # git would refuse to start with one of them missing
    return kept


def without_secrets(text: str, variables: Mapping[str, str]) -> str:
    """Cleans what a program printed, since it may have come by one of these values in another way."""
    # A variable that holds a path, such as SSH_AUTH_SOCK, only says where the secret is.
    values = (v for name, v in variables.items() if looks_secret(name, v) and not os.path.exists(v))
    return Secrets(*values, shortest=_SHORTEST_SECRET).clean(text)


@lru_cache(maxsize=1024)
def _is_withheld(name: str, value: str) -> bool:
    return (
        name.upper().startswith(_PROVIDER_PREFIXES)
        or looks_secret(name, value)
        or bool(_GIT_LOCATIONS.fullmatch(name))
    )
