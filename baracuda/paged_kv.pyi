from paged_kv import *  # noqa: F403
