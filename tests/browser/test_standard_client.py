import subprocess
from pathlib import Path

import pytest


@pytest.mark.browser
@pytest.mark.guarantee("web.stream")
def test_the_client_from_npm_chats_approves_attaches_and_reconnects_across_two_replicas(replicas):
    script = Path(__file__).with_name("client.js")
    done = subprocess.run(["node", script, *replicas], capture_output=True, text=True, timeout=55)
    assert (done.returncode, done.stdout) == (0, "agreed\n"), done.stderr[-3000:]
