"""The entry point of `python -m hsiclean`."""

from hsiclean.cli.main import main

if __name__ == "__main__":
    main()
