"""How many tokens to ask a server for at once. It shows none before a request ends, and a kill loses all of those."""

LONGEST, SHORTEST = 1024, 16  # tokens
SLOW_SECONDS = 40.0


class Stretch:
    """It stays at its longest on a fast server: each request has its own seed, so other lengths give other samples."""

    def __init__(self) -> None:
        self.tokens = LONGEST

    def see(self, tokens: int, seconds: float) -> None:
        """Takes an answer's length, and how long the server took over it."""
        if tokens < self.tokens / 8:  # the time of a short one is mostly that of its prompt, or of a queue
            return
        pace = seconds / tokens
        if seconds > SLOW_SECONDS / 4:
            while self.tokens > SHORTEST and pace * self.tokens > SLOW_SECONDS:
                self.tokens //= 2
        elif tokens >= self.tokens:
            self.tokens = min(2 * self.tokens, LONGEST)
