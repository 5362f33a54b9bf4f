"""Every workload, from one module for each family."""

from . import attention, cache, chunked, eager, engine, experts, families, host, quantized, recurrent, sampling

WORKLOADS = [
    workload
    for family in (attention, chunked, sampling, experts, recurrent, cache, host, eager, engine, quantized, families)
    for workload in family.WORKLOADS
]
