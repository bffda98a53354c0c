#!/usr/bin/env bash
# Runs a command beside an Ollama that serves one model, NAME, on 127.0.0.1:11434.
#
#   bash tests/real/ollama.sh NAME MODELFILE COMMAND...
#
# Ollama calls outside addresses, so both get a network namespace that has only loopback. They get a
# process namespace too, and so nothing outlives this script. QUANTIZE=q4_K_M quantises a 16-bit model.
set -euo pipefail

CACHE=$(cd "$(dirname "$0")/../.." && pwd)/.cache/real
fail() { echo "ollama.sh: $*" >&2; exit 1; }

if [ "${1:-}" != --isolated ]; then
    [ $# -ge 3 ] || fail "give a model's name, its Modelfile and a command"
    isolate=(unshare -n -p -f --kill-child --mount-proc)
    "${isolate[@]}" true 2>/dev/null || isolate+=(--map-root-user)  # for a user who is not root
    "${isolate[@]}" true || fail "no loopback-only network namespace can be made here, so Ollama was not started"
    # An environment of its own, because it crashes on the libraries that llama.cpp installs.
    if ! program=$(command -v ollama) && program=$CACHE/ollama/bin/ollama && [ ! -x "$program" ]; then
        micromamba create -q -y -p "$CACHE/ollama" -c conda-forge 'ollama=0.24.0=cpu*' ||
            fail "put ollama on PATH, or install micromamba so that it can be fetched"
    fi
    exec "${isolate[@]}" bash "$0" --isolated "$program" "$@"
fi

program=$2 name=$3 modelfile=$4
shift 4
unset "${!OLLAMA_@}" http_proxy https_proxy HTTP_PROXY HTTPS_PROXY
ollama() { HOME=$CACHE/ollama-home OLLAMA_NO_CLOUD=1 OLLAMA_NUM_PARALLEL=4 "$program" "$@"; }

ip link set lo up
mkdir -p "$CACHE/ollama-home"
ollama serve >"$CACHE/ollama.log" 2>&1 &
until ollama list >/dev/null 2>&1; do
    [ "$SECONDS" -lt 60 ] || fail "Ollama did not start: see $CACHE/ollama.log"
    sleep 0.5
done
ollama create "$name" -f "$modelfile" ${QUANTIZE:+--quantize "$QUANTIZE"} >"$CACHE/create.log" 2>&1 ||
    fail "see $CACHE/create.log"
"$@"
