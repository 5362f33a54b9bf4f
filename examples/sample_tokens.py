"""Greedy and sampled rows in one batch. With a seed for each row, every backend draws the same tokens."""

import numpy as np

import baracuda as bc

logits = 3 * np.random.default_rng(0).standard_normal((3, 1000), np.float32)
for step in range(4):
    print(bc.sample(logits, temperature=[0, 0.7, 1.2], top_p=[1, 0.9, 0.95], seed=[0, 11, 12], step=step))
