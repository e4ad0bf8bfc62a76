"""The arithmetic, compiled by Numba for this processor.

One rule makes a row's result the same, bit for bit, whatever it is batched with: every sum runs in an
order that depends only on the model's shapes and the row's own position. So no kernel uses `fastmath`,
and work is split between threads by outputs, never along a sum.
"""
