"""``python -m largemargin`` and ``torchrun -m largemargin``."""

from largemargin.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
