import asyncio
import sys

import psutil
import pytest

from retinue.workspace import Workspace

from support.tool_calls import call, fails, succeeds, written


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_output_and_exit_code(tmp_path):
    workspace = Workspace(tmp_path)
    assert await succeeds(workspace, "bash", command="cat; pwd") == str(tmp_path)
    assert await fails(workspace, "bash", command="echo a; echo b >&2; exit 3") == "a\nb\n[Exit code 3.]"


async def test_keys_and_a_hooks_repository_are_withheld(tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GROQ_API_KEY", "GIT_DIR", "ORDINARY"):
        monkeypatch.setenv(name, "planted")
    assert await succeeds(Workspace(tmp_path), "bash", command="env | grep =planted") == "ORDINARY=planted"


async def test_long_output_keeps_both_ends(tmp_path):
    text = await succeeds(Workspace(tmp_path), "bash", command="seq 1000000")
    assert len(text) < 16_000 and "bytes left out" in text
    assert text.startswith("1\n2\n") and text.endswith("\n1000000")


async def test_endless_output_ends_at_the_timeout(tmp_path):
    text = await fails(Workspace(tmp_path), "bash", command="yes", timeout=0.3)
    assert len(text) < 16_000 and "timeout of 0.3 s" in text


async def test_nothing_outlives_a_command(tmp_path):
    assert not is_running(
        await succeeds(Workspace(tmp_path, sandbox=False), "bash", command="sleep 100 & echo $!")
    )


async def test_a_cancel_comes_out_only_when_the_group_has_ended(tmp_path):
    command = "trap '' TERM; sleep 100 & echo $! > pid; wait"
    task = asyncio.create_task(call(Workspace(tmp_path, sandbox=False), "bash", command=command))
    pid = await written(tmp_path / "pid")
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0)
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not is_running(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a session's processes")
async def test_a_job_with_a_group_of_its_own_is_ended_too(tmp_path):
    assert not is_running(
        await succeeds(Workspace(tmp_path, sandbox=False), "bash", command="set -m; sleep 100 & echo $!")
    )
