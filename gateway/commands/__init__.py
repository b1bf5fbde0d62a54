"""One module for each subcommand, with `add_arguments(parser)` and `main(args)`."""


class UsageError(Exception):
    """Something that the operator can put right. It is printed as one line, with no traceback."""
