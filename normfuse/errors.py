"""The one exception that users need to catch."""


class NormfuseError(Exception):
    """A refusal. Its message is one sentence that names the cause and the way out."""
