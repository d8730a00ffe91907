import sys


def say(message: str) -> None:
    """Tell the user something on standard error, which leaves standard output to results."""
    print(message, file=sys.stderr, flush=True)
