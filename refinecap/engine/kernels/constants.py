"""Constants shared by the kernels and the PyTorch code. Must not import numba.

They are defined in this package because its sources are the key of the kernels' disk cache.
"""

MASKED_LOGIT = -1e30
"""The logit of a masked token. Finite, so that multiplying it by 0 gives 0 instead of NaN."""

NORM_CHUNK_COUNT = 32
"""The layer norm's partial sums. Fixed, so that results do not depend on the thread count."""
