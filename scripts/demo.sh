#!/usr/bin/env bash
# Usage: scripts/demo.sh [FILE [LABEL]]
# Sets everything up, trains a classifier on FILE or on synthetic counts, and times the loader.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
set_up
exec "$venv/bin/python" "$root/scripts/demo.py" "$@"
