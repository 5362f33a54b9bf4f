"""Recurrent layers: Mamba-2's scan, the gated delta rule with its gates, and the causal convolution."""

from .conv import causal_conv1d
from .delta import gated_delta_rule
from .gating import gdn_gating
from .scan import selective_scan

__all__ = ["causal_conv1d", "gated_delta_rule", "gdn_gating", "selective_scan"]
