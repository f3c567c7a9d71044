#!/usr/bin/env bash
# Usage: scripts/test.sh [PYTEST ARGUMENT...]
# Sets everything up and runs the tests. SPARSELOADER_CORPUS may name a folder of real files.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
set_up test lint
if [ -n "${SPARSELOADER_CORPUS:-}" ]; then
    SPARSELOADER_CORPUS=$(cd "$SPARSELOADER_CORPUS" && pwd)
fi
cd "$root"
# Where there is no GPU, the tests that need one run on a simulation.
exec "$venv/bin/python" -m pytest -p tests.cuda.simulated_gpu --quick-simulation "$@"
