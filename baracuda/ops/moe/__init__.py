"""Mixture-of-experts routing, the grouped GEMM, and the sum over experts."""

from .gemm import moe_gemm
from .routing import Routing, moe_route
from .summing import moe_sum

__all__ = ["Routing", "moe_gemm", "moe_route", "moe_sum"]
