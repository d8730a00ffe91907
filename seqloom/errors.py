class SeqloomError(Exception):
    """A mistake that the user can mend. The command line shows the message and no traceback."""

    exit_status = 1


class LostContact(SeqloomError):
    """Another rank died or hung. Starting again may well succeed."""

    exit_status = 75  # EX_TEMPFAIL


class NewerFormat(SeqloomError):
    """A file was written by a later release."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
