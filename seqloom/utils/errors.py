"""The errors that end a command with a message and an exit status."""

import signal


class SeqloomError(Exception):
    """A mistake that the user can mend. The command line shows the message and no traceback."""

    exit_status = 1


class TemporaryFailure(SeqloomError):
    """Starting again may well succeed."""

    exit_status = 75  # EX_TEMPFAIL


class LostContact(TemporaryFailure):
    """Another rank died or hung."""


def service_error(message: str, cause: BaseException) -> SeqloomError:
    """The error for a failed call to a web service. It is temporary if the service was busy or out of reach."""
    error: BaseException | None = cause
    while error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status:
            return (TemporaryFailure if status == 429 or status >= 500 else SeqloomError)(message)
        if isinstance(error, TimeoutError | ConnectionError):
            return TemporaryFailure(message)
        error = error.__cause__ or error.__context__
    return SeqloomError(message)


class NewerFormat(SeqloomError):
    """A file was written by a later release."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number

    @property
    def is_deliberate(self) -> bool:
        """Ctrl-C and W&B's Stop button send SIGINT. A scheduler sends other signals."""
        return self.signal_number == signal.SIGINT
