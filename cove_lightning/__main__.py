"""`python -m cove_lightning` is the `cove` command."""

from cove_lightning.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
