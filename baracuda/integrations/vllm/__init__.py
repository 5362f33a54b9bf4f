"""baracuda as an attention backend of vLLM.

Every vLLM process calls `register`, whichever backend it uses. So that loads no more of vLLM than its registry, and
opens no device. The other modules are imported once the backend is chosen.
"""

from . import releases

__all__ = ["register"]


def register() -> str | None:
    """Makes the backend known to vLLM, and returns the name that chooses it, or None if it can have none."""
    return releases.claim_name(f"{__name__}.backend.BaracudaBackend")
