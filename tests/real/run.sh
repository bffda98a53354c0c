#!/usr/bin/env bash
# Runs tests/real against the embedded engine, and against llama.cpp and Ollama, which it starts and stops.
#
#   PYTHON=.venv/bin/python bash tests/real/run.sh [pytest arguments]
#
# PYTHON has Retinue and pytest installed. What is fetched or built is kept in .cache/real.
set -euo pipefail
cd "$(dirname "$0")/../.."

PYTHON=${PYTHON:-python3}
CACHE=$PWD/.cache/real
SOURCE_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
MODEL=$CACHE/model.gguf
TEMPLATE=$CACHE/template.jinja
LOG=$CACHE/server.log
STARTUP_SECONDS=120

say() { echo "test-real: $*" >&2; }
fail() { say "$*"; exit 1; }

find_server() {
    if SERVER=$(command -v llama-server); then return; fi
    SERVER=$CACHE/llama/bin/llama-server
    if [ -x "$SERVER" ]; then return; fi
    command -v micromamba >/dev/null ||
        fail "put llama.cpp's llama-server on PATH, or install micromamba so that it can be fetched"
    say "installing llama.cpp from conda-forge"
    micromamba create -q -y -p "$CACHE/llama" -c conda-forge 'llama.cpp=9222=cpu*' ||
        fail "llama.cpp could not be installed from conda-forge: put llama-server on PATH"
}

build_model() {
    if [ -f "$MODEL" ] && [ -f "$TEMPLATE" ]; then return; fi
    say "converting $SOURCE_MODEL to GGUF (once; it takes a few minutes)"
    PYTHON=$PYTHON bash tests/real/gguf.sh "$SOURCE_MODEL" "$MODEL" "$TEMPLATE"
}

start_server() {
    local port
    port=$("$PYTHON" -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
    URL=http://127.0.0.1:$port
    "$SERVER" --model "$MODEL" --host 127.0.0.1 --port "$port" --ctx-size 4096 --parallel 1 --threads 1 \
        --jinja --chat-template-file "$TEMPLATE" >"$LOG" 2>&1 &
    SERVER_PID=$!
    trap 'kill "$SERVER_PID" 2>/dev/null || true; wait "$SERVER_PID" 2>/dev/null || true' EXIT
    trap 'exit 130' INT TERM
    local deadline=$((SECONDS + STARTUP_SECONDS))
    until "$PYTHON" -c '
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=5)
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)' "$port" 2>/dev/null; do
        kill -0 "$SERVER_PID" 2>/dev/null || fail "llama-server stopped: see $LOG"
        [ "$SECONDS" -lt "$deadline" ] || fail "llama-server was not ready in $STARTUP_SECONDS s: see $LOG"
        sleep 0.5
    done
}

"$PYTHON" -c 'import pytest, retinue' 2>/dev/null ||
    fail "set PYTHON to an interpreter that has Retinue and pytest installed (now: $PYTHON)"
mkdir -p "$CACHE"
find_server
build_model
start_server
HF_HOME=$CACHE/huggingface TEST_REAL_SERVER_URL=$URL "$PYTHON" -m pytest tests/real "$@"
TEST_REAL_OLLAMA=1 bash tests/real/ollama.sh smollm2 tests/real/smollm2.Modelfile "$PYTHON" -m pytest tests/real "$@"
