"""Mixture-of-experts routing and products. `linear` is the one-expert case, and is public as `dense.linear`."""

from .gemm import moe_gemm
from .one_expert import linear as linear
from .routing import Routing, moe_route
from .summing import moe_sum

__all__ = ["Routing", "moe_gemm", "moe_route", "moe_sum"]
