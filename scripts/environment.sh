# Sourced by the other scripts: makes a virtual environment and installs the package in it.
#   PYTHON             the interpreter to build it from (default: the first of 3.11 or newer)
#   SPARSELOADER_VENV  where it goes (default: .venv in the checkout)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${SPARSELOADER_VENV:-$root/.venv}

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "error: sparseloader needs Python 3.11 or newer; name one in PYTHON" >&2
    return 1
}

pip_install() {
    "$venv/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check "$@"
}

# Prints cu12 or cu13, to match torch's build, if torch can use an NVIDIA GPU; else nothing.
cupy_extra() {
    "$venv/bin/python" - <<'PY'
import shutil, sys, torch
if torch.version.cuda and torch.cuda.is_available():
    print("cu" + torch.version.cuda.partition(".")[0])
elif shutil.which("nvidia-smi"):
    print(f"warning: torch {torch.__version__} can't use a GPU here, so the CPU will be used."
          " Install a build of torch that fits the driver in the environment.", file=sys.stderr)
PY
}

# set_up [EXTRA...]: does nothing if these were installed since the requirements last changed.
set_up() {
    local stamp python gpu extras
    stamp=$venv/.set-up-$({ echo "$root $*"; cat "$root/pyproject.toml" "$root/constraints.txt"; } | cksum | cut -d' ' -f1)
    [ -e "$stamp" ] && return
    echo "Setting up $venv. The first time, this takes a few minutes." >&2
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    # A torch that is already there was chosen for this machine, and stays.
    "$venv/bin/python" -c 'import torch' 2>/dev/null ||
        pip_install --constraint "$root/constraints.txt" torch numpy
    gpu=$(cupy_extra)
    extras="$* $gpu"
    # `test` brings CuPy for CUDA 13, which can't share an environment with the one for 12.
    [ "$gpu" = cu12 ] && extras=${extras/test/test-base}
    extras=$(echo $extras | tr ' ' ,)
    grep -v '^torch==' "$root/constraints.txt" >"$venv/constraints.txt"
    pip_install --constraint "$venv/constraints.txt" --editable "$root${extras:+[$extras]}"
    # On all cores, where pip would use one. Some packages ship files that are meant not to compile.
    "$venv/bin/python" -m compileall -qq -j 0 "$venv/lib" 2>/dev/null || true
    touch "$stamp"
}
