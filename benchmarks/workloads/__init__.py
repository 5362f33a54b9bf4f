"""Every workload, from one module for each family."""

from . import attention, cache, chunked, eager, engine, experts, families, host, linear, quantized, recurrent, sampling

_OPS = attention, chunked, sampling, experts, recurrent, cache, linear, host, eager
WORKLOADS = [workload for family in (*_OPS, engine, quantized, families) for workload in family.WORKLOADS]
