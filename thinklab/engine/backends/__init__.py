"""What runs the decoder: Paddle, our CUDA kernels, or 8-bit products on the CPU."""
