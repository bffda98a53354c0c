#!/usr/bin/env bash
# Starts a two-node Ray cluster, runs its tests or another command against it, and ends it.
#
#   PYTHON=.venv/bin/python bash tests/ray_cluster/run.sh [pytest arguments]
#   PYTHON=.venv/bin/python bash tests/ray_cluster/run.sh -- COMMAND [ARGUMENTS]
#
# Ray listens on every interface and calls outside addresses, so it gets a network namespace that has
# only loopback. It gets a process namespace too, and so nothing outlives this script.
set -euo pipefail
cd "$(dirname "$0")/../.."

PYTHON=${PYTHON:-python3}
fail() { echo "test-ray: $*" >&2; exit 1; }

"$PYTHON" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' \
    retinue ray psutil pytest ||
    fail "set PYTHON to an interpreter that has retinue[dev] installed (now: $PYTHON)"

isolate=(unshare -n -p -f --kill-child --mount-proc)
if ! "${isolate[@]}" true 2>/dev/null; then
    isolate+=(--map-root-user)  # for a user who is not root
    if ! refusal=$("${isolate[@]}" true 2>&1); then
        echo "test-ray: SKIPPED. No loopback-only network namespace can be made here," \
            "so Ray was not started ($refusal)" >&2
        [ "${1:-}" != -- ]  # the tests are skipped, but a command that did not run has failed
        exit
    fi
fi

if [ "${1:-}" = -- ]; then
    shift
    [ $# -gt 0 ] || fail "give a command after --"
else
    set -- "$PYTHON" -m pytest tests/ray_cluster --maxfail=3 "$@"  # a failure may cost a whole timeout
fi

scratch=$(mktemp -d /tmp/retinue-ray.XXXXXX)  # short, because Ray keeps its sockets there
namespace=
finish() {
    if [ -n "$namespace" ]; then kill -KILL "$namespace" && wait "$namespace" || true; fi 2>/dev/null
    rm -rf "$scratch" 2>/dev/null || { sleep 1; rm -rf "$scratch"; }  # a dying process may still write
}
trap finish EXIT
trap 'exit 130' INT TERM HUP

# The shell stays as process 1, to reap what a killed node leaves.
"${isolate[@]}" bash -c '"$@"; exit $?' cluster "$PYTHON" tests/support/ray_nodes.py "$scratch" "$@" <&0 &
namespace=$!
status=0
wait "$namespace" || status=$?
namespace=
exit "$status"
