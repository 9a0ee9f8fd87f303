"""The fast CPU back end: 8-bit matrix products from ONNX Runtime, and Numba kernels for all that lies between them.

Rounding to 8 bits would magnify any difference in the last bit of a float. So every kernel works on one token at a
time, in an order that depends on nothing else, and a token's logits are the same bits in any batch.
"""
