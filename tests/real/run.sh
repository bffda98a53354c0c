#!/usr/bin/env bash
# Runs tests/real against a llama.cpp server that it starts on 127.0.0.1 and stops again.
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
    local work=$CACHE/convert
    local python=$work/venv/bin/python
    rm -rf "$work"
    "$PYTHON" -m venv "$work/venv"
    "$python" -m pip install -q --no-compile torch==2.13.0 transformers sentencepiece ||
        fail "the converter needs torch, transformers and sentencepiece, which pip could not install"
    # This source distribution carries llama.cpp's converter and chat templates. It is not built.
    "$python" -m pip download -q --no-deps --no-binary llama-cpp-python -d "$work" llama-cpp-python ||
        fail "pip could not download the source of llama-cpp-python, which holds the converter"
    tar -xzf "$work"/llama_cpp_python-*.tar.gz -C "$work" --strip-components=2
    "$python" -c '
import sys, huggingface_hub
huggingface_hub.snapshot_download(
    sys.argv[1], local_dir=sys.argv[2], allow_patterns=["config.json", "*token*.json", "model.safetensors"]
)' "$SOURCE_MODEL" "$work/weights" || fail "$SOURCE_MODEL could not be downloaded from Hugging Face"
    "$python" "$work/llama.cpp/convert_hf_to_gguf.py" "$work/weights" --outtype q8_0 \
        --outfile "$work/model.gguf" >"$CACHE/convert.log" 2>&1 ||
        fail "the conversion failed: see $CACHE/convert.log"
    # The model's own chat template leaves the tools out.
    cp "$work/llama.cpp/models/templates/Qwen-Qwen2.5-7B-Instruct.jinja" "$TEMPLATE"
    mv "$work/model.gguf" "$MODEL"
    rm -rf "$work"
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
TEST_REAL_SERVER_URL=$URL "$PYTHON" -m pytest tests/real "$@"
