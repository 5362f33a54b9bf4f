from shaders import *  # noqa: F403
