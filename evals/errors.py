"""The ways in which an evaluation can fail. Each message names the cause, and the cure if there is one."""


class EvalError(Exception):
    """Work that could not finish."""


class InputError(EvalError):
    """A mistake in what the caller gave."""


class EndpointError(InputError):
    """The key, model or URL is wrong, so no request can succeed."""


class RequestFailed(EvalError):
    """One request got no usable answer, however often it was tried."""


class RequestRefused(RequestFailed):
    """The server rejects this very request, or the model cannot do it, so it is not tried again."""


class PromptTooLong(RequestRefused):
    """The prompt and the tokens asked for do not fit the model's context."""


class NoScore(EvalError):
    """So many answers or judgments failed that a score of the rest would mislead."""
