"""Matrix products, plain and grouped by expert: what `dense.linear` and `moe_gemm` run."""
