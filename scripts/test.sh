#!/usr/bin/env bash
# Usage: scripts/test.sh [--quick] [PYTEST ARGUMENT...]
# Sets everything up and runs the tests. SPARSELOADER_CORPUS may name a folder of real files.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
set_up test lint
if [ -n "${SPARSELOADER_CORPUS:-}" ]; then
    SPARSELOADER_CORPUS=$(cd "$SPARSELOADER_CORPUS" && pwd)
fi
cd "$root"
if [ "${1:-}" = --quick ]; then
    # What runs in this one process on the CPU: no CUDA check, framework, rank or worker.
    exec "$venv/bin/python" -m pytest -m "not gpu and not emulated" "${@:2}" \
        tests/store/test_{store,views,operators,reductions,packed,names}.py \
        tests/loader/test_{samplers,plan,batches,outputs,tokens,sampling,resume,shards}.py \
        tests/loader/test_{chains,extending,released_states}.py \
        tests/kernels/test_{memory,threads,tokens,unpack}.py \
        tests/folder/test_{folder,released}.py \
        tests/io/test_{memory,anndata_files,bare_files,tenx,joining,readers}.py \
        tests/ops/test_{products,aggregation,slices}.py
fi
# Files run side by side, so idle OpenMP threads must not spin; `-n 0` gives one process.
export OMP_WAIT_POLICY=passive
# Where there is no GPU, the tests that need one run on a simulation.
exec "$venv/bin/python" -m pytest -n auto --maxprocesses 4 --dist loadfile \
    -p tests.cuda.simulated_gpu --quick-simulation "$@"
