from backends import *  # noqa: F403
