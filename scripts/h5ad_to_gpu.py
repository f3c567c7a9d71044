"""`sparseloader convert`, from a checkout that need not be installed.

    python scripts/h5ad_to_gpu.py IN... OUT --device cuda

With `--device`, the new store is then loaded there and sampled rows are compared with the source.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from sparseloader.cli import main

    main(["convert", *sys.argv[1:]])
