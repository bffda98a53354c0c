"""Where programs keep their credentials, which neither a sandboxed command nor a file tool reads."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from retinue.processes.terms import is_within
from retinue.workspace.private import lying_in

_IN_HOME = """
    .ssh .gnupg .aws .azure .kube .docker .oci .config/gcloud .config/gh .config/hub .config/glab-cli
    .config/op .config/doctl .config/rclone .config/sops .config/anthropic .config/github-copilot
    .config/git/credentials .git-credentials .netrc .npmrc .yarnrc.yml .pypirc .pgpass .my.cnf .s3cfg .boto
    .vault-token .password-store .cargo/credentials .cargo/credentials.toml .gem/credentials
    .m2/settings.xml .gradle/gradle.properties .terraform.d/credentials.tfrc.json .cache/huggingface/token
    .cache/huggingface/stored_tokens .ollama/id_ed25519 .local/share/keyrings .mozilla .config/google-chrome
    .config/chromium Library/Keychains Library/Cookies .bash_history .zsh_history .psql_history
    .codex/auth.json .claude.json .claude/.claude.json .claude/.credentials.json .claude/projects
    .claude/history.jsonl .claude/settings.json .claude/settings.local.json .retinue/sessions
    .retinue/trusted .retinue/settings.json .retinue/settings.local.json
"""
_OF_SYSTEM = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssl/private")
# Each variable moves one file or folder of the home folder elsewhere.
_MOVED_BY = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_CACHE_HOME": ".cache",
    "XDG_DATA_HOME": ".local/share",
    "AWS_CONFIG_FILE": ".aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": ".aws/credentials",
    "AZURE_CONFIG_DIR": ".azure",
    "CARGO_HOME": ".cargo",
    "CLAUDE_CONFIG_DIR": ".claude",
    "CLOUDSDK_CONFIG": ".config/gcloud",
    "CODEX_HOME": ".codex",
    "DOCKER_CONFIG": ".docker",
    "GH_CONFIG_DIR": ".config/gh",
    "GNUPGHOME": ".gnupg",
    "GOOGLE_APPLICATION_CREDENTIALS": ".config/gcloud/application_default_credentials.json",
    "GRADLE_USER_HOME": ".gradle",
    "HF_HOME": ".cache/huggingface",
    "HF_TOKEN_PATH": ".cache/huggingface/token",
    "KUBECONFIG": ".kube/config",
    "NETRC": ".netrc",
    "NPM_CONFIG_USERCONFIG": ".npmrc",
    "PASSWORD_STORE_DIR": ".password-store",
    "PGPASSFILE": ".pgpass",
}


def credentials(root: str) -> Iterator[str]:
    home = os.path.expanduser("~")
    yield from _OF_SYSTEM
    yield from (os.path.join(home, name) for name in _IN_HOME.split())
    # A variable may name `/dev/null` to say "none", or a folder that a command cannot do without.
    needed = [os.path.realpath(each) for each in (root, home, "/tmp")]
    for path in map(os.path.abspath, _moved()):
        real = os.path.realpath(path)
        if os.path.isfile(real) or (
            os.path.isdir(real) and not any(is_within(each, real) for each in needed)
        ):
            yield path


def hiding_credentials(hidden: Callable[[Path], bool] | None, root: str) -> Callable[[Path], bool] | None:
    """Adds to `hidden` those that lie below the root, as they do where that is the home folder."""
    places = (real for real in map(os.path.realpath, credentials(root)) if real != root)
    if not (below := [real for real in places if is_within(real, root)]):
        return hidden
    is_credential = lying_in(below)
    return lambda path: is_credential(path) or bool(hidden and hidden(path))


def _moved() -> Iterator[str]:
    for variable, usual in _MOVED_BY.items():
        for place in filter(None, os.environ.get(variable, "").split(os.pathsep)):
            inside = [name.removeprefix(usual) for name in _IN_HOME.split() if name.startswith(f"{usual}/")]
            yield from (os.path.expanduser(place) + rest for rest in inside or [""])
