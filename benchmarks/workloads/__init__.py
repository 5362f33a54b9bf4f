"""Every workload, from one module for each family."""

from . import attention, cache, chunked, experts, host, recurrent, sampling

WORKLOADS = [
    workload
    for family in (attention, chunked, sampling, experts, recurrent, cache, host)
    for workload in family.WORKLOADS
]
