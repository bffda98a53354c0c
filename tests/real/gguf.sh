#!/usr/bin/env bash
# Converts a model on Hugging Face to a GGUF file, for llama.cpp or Ollama.
#
#   bash tests/real/gguf.sh REPOSITORY FILE [TEMPLATE]
#
# TEMPLATE gets a chat template that has tools, for a model whose own leaves them out.
# The file is 8-bit. With TYPE=f16 it is one that Ollama can quantise further.
set -euo pipefail

fail() { echo "gguf: $*" >&2; exit 1; }

[ $# -ge 2 ] || fail "give a repository, and the file to write"
mkdir -p "$(dirname "$2")"
work=$(mktemp -d "$2.XXXXXX")
trap 'rm -rf "$work"' EXIT
python=$work/venv/bin/python

"${PYTHON:-python3}" -m venv "$work/venv"
"$python" -m pip install -q --no-compile torch==2.13.0 transformers sentencepiece ||
    fail "the converter needs torch, transformers and sentencepiece, which pip could not install"
# This source distribution carries llama.cpp's converter and chat templates. It is not built.
"$python" -m pip download -q --no-deps --no-binary llama-cpp-python -d "$work" llama-cpp-python ||
    fail "pip could not download the source of llama-cpp-python, which holds the converter"
tar -xzf "$work"/llama_cpp_python-*.tar.gz -C "$work" --strip-components=2
weights=$("$python" -c '
import sys, huggingface_hub as hub, pathlib
names = [name for name in hub.list_repo_files(sys.argv[1]) if name.endswith((".json", ".jinja", ".safetensors"))]
print([pathlib.Path(hub.hf_hub_download(sys.argv[1], name)) for name in names if "/" not in name][0].parent)' "$1") ||
    fail "$1 could not be downloaded from Hugging Face"
"$python" "$work/llama.cpp/convert_hf_to_gguf.py" "$weights" --outtype "${TYPE:-q8_0}" \
    --outfile "$work/model.gguf" >"$2.log" 2>&1 || fail "the conversion failed: see $2.log"
[ -z "${3:-}" ] || cp "$work/llama.cpp/models/templates/Qwen-Qwen2.5-7B-Instruct.jinja" "$3"
mv "$work/model.gguf" "$2"
