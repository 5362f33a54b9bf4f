"""Every workload, from one module for each family."""

from . import attention, cache, chunked, experts, host, recurrent, sampling, step

WORKLOADS = [
    workload
    for family in (attention, chunked, sampling, experts, recurrent, cache, step, host)
    for workload in family.WORKLOADS
]
