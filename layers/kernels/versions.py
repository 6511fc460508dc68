"""What differs between the versions of JAX, in the CPU library that XLA gives its fastest work to."""

import jax

SHARES_BATCH = jax.__version_info__ >= (0, 11)
"""Otherwise threads share only a convolution's output channels and its width."""

MAXIMUM_KEEPS_NAN = jax.__version_info__ >= (0, 12, 2)
"""Otherwise the library's maximum drops a NaN, and layers avoid the forms that it would take."""

TAKES_TRANSPOSED = jax.__version_info__ >= (0, 12, 2)
"""Whether it takes `a.T @ b`. Threads then share a long sum well only if it is cut into a batch."""
