"""`python -m ntkspec`."""

from ntkspec.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
