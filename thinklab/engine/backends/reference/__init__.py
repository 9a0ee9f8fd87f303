"""The float32 reference, written once over an array library. Here that is NumPy, and `paddle/` supplies Paddle."""
