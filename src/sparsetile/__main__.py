"""`python -m sparsetile`."""

from sparsetile.cli import main

if __name__ == "__main__":
    main()
