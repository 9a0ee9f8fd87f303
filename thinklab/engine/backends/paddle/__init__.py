"""The reference back end: plain float32 Paddle."""
