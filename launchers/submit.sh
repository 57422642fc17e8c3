#!/usr/bin/env bash
# Fetches what a sweep needs, then submits it, with the site profiles of launchers/launcher/ on offer.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
if [ -z "${PYTHON:-}" ]; then
  if [ -x "$here/../.venv/bin/python" ]; then PYTHON=$here/../.venv/bin/python; else PYTHON=python3; fi
fi
"$PYTHON" -m cl_sweep stage --config-dir "$here" launcher=slurm "$@"
"$PYTHON" -m cl_sweep --multirun --config-dir "$here" launcher=slurm "$@"
