"""Sorting along rows, and choosing each row's largest values."""

from .api import argsort, sort, topk, topk_sigmoid, topk_softmax

__all__ = ["argsort", "sort", "topk", "topk_sigmoid", "topk_softmax"]
