import contextlib
import sys

import psutil
import pytest

from retinue import Workspace

from support.stores import eventually, output, program
from support.tool_calls import succeeds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the watchdog reads /proc")

BASH = """
    import threading
    from retinue.processes.running import Job, run_process
    def bash(script):
        show = lambda data: print(data.decode(), end="")
        run_process(Job(["bash", "-c", script], "/", 50), threading.Event(), show)
"""


@pytest.fixture
def started():
    """Reads a process id that the program prints."""
    processes = []

    def read(host):
        processes.append(psutil.Process(int(host.stdout.readline())))
        return processes[-1]

    yield read
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.guarantee("store.no-orphans")
def test_a_default_timeout_for_sockets_does_not_end_the_watchdog(started):
    setting = "    import socket; socket.setdefaulttimeout(5); bash('true')\n"
    with program(BASH + setting + "    bash('sleep 0.3; sleep 50 & echo $!; wait')") as host:
        grandchild = started(host)
    eventually(lambda: ended(grandchild))


@pytest.mark.guarantee("tenant.guest")
def test_no_program_is_run_whose_exit_code_would_be_lost():
    setting = "    import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); sys.stderr = sys.stdout\n"
    printed = output(BASH + setting + "    bash('echo $((6 * 7))')")
    assert "this process ignores SIGCHLD" in printed
    assert "42" not in printed.splitlines()


@pytest.mark.guarantee("store.no-orphans")
@pytest.mark.parametrize(
    "script",
    [
        "(sleep 50 & echo $!); sleep 50",
        "trap '' TERM; sleep 50 & echo $!; wait",
        "setsid sh -c 'echo $$; exec sleep 50' & wait",
        "exec env -i sh -c 'sleep 50 & echo $!; wait'",
    ],
    ids=["orphan", "deaf", "own-session", "no-environment"],
)
def test_a_commands_processes_end_when_we_are_killed(started, script):
    with program(BASH + "    bash(sys.argv[1])", script) as host:
        grandchild = started(host)
        assert not ended(grandchild)
    eventually(lambda: ended(grandchild))


def test_only_what_is_still_tied_is_ended_and_a_forked_child_does_not_delay_it(started):
    code = """
        import subprocess
        from retinue.processes.ties import ends_with_us
        def start(tie):
            return subprocess.Popen(["sleep", "50"], env=os.environ | tie.environment).pid
        with ends_with_us() as tie:
            print(start(tie))
        with ends_with_us() as tie:
            if forked := os.fork():
                print(forked, start(tie), sep="\\n")
            sys.stdin.read()
    """
    with program(code) as host:
        untied, forked, tied = started(host), started(host), started(host)
        host.kill()
        eventually(lambda: ended(tied))
        assert not ended(untied) and not ended(forked)


async def test_a_command_runs_on_a_python_that_was_built_without_memfd(tmp_path, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert "ran" in await succeeds(Workspace(tmp_path), "bash", command="echo ran")
