"""`thinklab serve`: an OpenAI-compatible front on the generator."""

from thinklab.server.lifecycle import running, serve

__all__ = ["running", "serve"]
