"""The float32 reference on Paddle, which is an extra."""
