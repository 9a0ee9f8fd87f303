"""Whether the reference can run on Paddle here. This file imports without Paddle."""

from importlib import import_module

NOT_INSTALLED = "Paddle is not installed"
_OLDEST = (3, 0)


def paddle_obstacle() -> str | None:
    """Why Paddle cannot be used, or None if it can. It is the user's own, so it may be of any age or broken."""
    try:
        paddle = import_module("thinklab.engine.backends.paddle.library").paddle
        version = int(paddle.version.major), int(paddle.version.minor)
    except Exception as error:  # it loads native libraries, which fail in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == "paddle":
            return NOT_INSTALLED
        return f"Paddle does not import ({error!s:.200})"
    if (0, 0) < version < _OLDEST:  # a build from source calls itself 0.0.0
        return f"Paddle {paddle.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}"
    return None
