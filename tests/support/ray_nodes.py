"""Ray nodes on loopback. tests/ray_cluster/run.sh runs this inside its namespaces: SCRATCH COMMAND..."""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HEAD, SECOND = "127.0.0.2", "127.0.0.3"
ADDRESS = f"{HEAD}:6379"
STARTUP_SECONDS = 120
RAY = (sys.executable, "-m", "ray.scripts.scripts")
KEPT_VARIABLES = ("PATH", "LANG", "LC_ALL", "TERM", "LD_LIBRARY_PATH")
GET_FLAGS, SET_FLAGS, UP = 0x8913, 0x8914, 1  # from linux/sockios.h and linux/if.h
INTERFACE = struct.Struct("16sH22x")


def interface_flags(name, new=None):
    with socket.socket() as handle:
        request = INTERFACE.pack(name.encode(), new or 0)
        return INTERFACE.unpack(fcntl.ioctl(handle, GET_FLAGS if new is None else SET_FLAGS, request))[1]


def interfaces_up():
    return [name for _, name in socket.if_nameindex() if interface_flags(name) & UP]


def require_isolation():
    if "TEST_RAY_SCRATCH" not in os.environ or interfaces_up() != ["lo"]:
        raise RuntimeError("Ray runs only in the loopback-only namespace of tests/ray_cluster/run.sh")


class Node:
    def __init__(self, ip, *options):
        require_isolation()
        scratch = os.environ["TEST_RAY_SCRATCH"]
        descriptor, log = tempfile.mkstemp(".log", "node-", scratch)
        self.ip, self._log = ip, Path(log)
        command = [*RAY, "start", "--block", f"--node-ip-address={ip}", "--disable-usage-stats"]
        self._process = subprocess.Popen(
            [*command, "--object-store-memory=100000000", *options],
            env={**os.environ, "HOME": scratch, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
        )
        os.close(descriptor)
        deadline = time.monotonic() + STARTUP_SECONDS
        while "Ray runtime started" not in self._log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"the Ray node {ip} did not start:\n{self._log.read_text()}")
            time.sleep(0.1)

    def kill(self):
        """As a power cut would: all its processes freeze first, so none can report another's death."""
        if self._process.poll() is None:
            launcher = psutil.Process(self._process.pid)
            processes = [launcher, *launcher.children(recursive=True)]
            for signal in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        signal(process)
        self._process.wait()


def use_environment(scratch):
    """No keys, endpoints, proxies or Ray settings of the machine."""
    kept = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
    os.environ.clear()
    os.environ.update(
        kept,
        HOME=str(scratch),
        TEST_RAY_SCRATCH=str(scratch),
        PYTHONPATH=str(Path(__file__).resolve().parents[1]),  # so that workers can import `support`
        RAY_TMPDIR=str(scratch),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
        RAY_AUTH_MODE="token",
        RAY_health_check_period_ms="1000",  # a dead node is written off sooner; a slow one is not
    )
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")


def main(scratch, *command):
    if interfaces_up():
        sys.exit("test-ray: this is not a new network namespace, so Ray was not started")
    interface_flags("lo", interface_flags("lo") | UP)
    use_environment(Path(scratch))
    require_isolation()
    subprocess.run([*RAY, "get-auth-token", "--generate"], check=True, capture_output=True)
    os.environ["RAY_AUTH_TOKEN_PATH"] = f"{scratch}/.ray/auth_token"  # each test has a HOME of its own
    Node(HEAD, "--head", "--include-dashboard=false", "--num-cpus=1")
    Node(SECOND, f"--address={ADDRESS}", "--num-cpus=1")
    os.environ["RAY_ADDRESS"] = ADDRESS
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
