"""Scalar expressions for `score_mod`: traced once, then evaluated in NumPy or printed as CUDA or WGSL.

The functions here are NumPy's own, so `bc.expr.where` and `np.where` are the same spelling.
"""

from numpy import abs, exp, log, maximum, minimum, sqrt, tanh, where

from .program import Expr
from .tracer import trace

__all__ = ["Expr", "abs", "exp", "log", "maximum", "minimum", "sqrt", "tanh", "trace", "where"]
