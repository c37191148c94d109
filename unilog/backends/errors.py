"""What a backend raises to tell delivery that a retry is not the answer."""


class PermanentError(Exception):
    """Waiting will not help: the run was deleted, a quota is used up, an id is wrong.

    The message is shown once, so let it say what to do. `flush` and exit do not wait for this backend.
    """


class CredentialsError(PermanentError):
    """The tracker refused the credentials. The message says where to correct them."""


class QuotaError(PermanentError):
    """The tracker has no room for more of something.

    Raised by `write`, it sets aside the series that no longer fit, and the others go on.
    """


class StartOver(Exception):
    """The tracker no longer has what it was sent. It is opened again with an empty `state`, and gets the whole run."""


class Resend(Exception):
    """What was queued since `open` may be lost. It is opened again, and gets all that no `close` has confirmed.

    For a backend with ``confirms_at_close``, from `write`, `poll` or `update`.
    """


class NotReplaceable(Exception):
    """The tracker's run has to stay after a rewind, so its curves overlap. The message says why."""
