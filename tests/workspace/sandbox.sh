#!/usr/bin/env bash
# Runs the tests of the real sandbox as root and as an ordinary user, for whom bubblewrap works differently.
set -euo pipefail
cd "$(dirname "$0")/../.."
tests=(env PYTHONDONTWRITEBYTECODE=1 "$PYTHON" -m pytest -q -p no:cacheprovider -m sandbox tests/workspace)

"${tests[@]}"
if [ "$(id -u)" != 0 ]; then
  exec sudo -n env "PATH=$PATH" "${tests[@]}"
fi

# Python or the checkout may be in root's home, which nobody may enter. In this view it holds only those.
view=(bwrap --dev-bind / / --tmpfs /root)
for folder in "$("$PYTHON" -c 'import sys; print(sys.base_prefix)')" "$PWD"; do
  [[ $folder != /root/* ]] || view+=(--dir "$folder" --ro-bind "$folder" "$folder")
done
"${view[@]}" setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups \
  env LOGNAME=nobody USER=nobody HOME=/ "${tests[@]}"
