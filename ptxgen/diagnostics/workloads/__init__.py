"""For each library kernel, a launch to try or to time, with torch's way to do the same.

The reference on the host holds for the kernel's default parameters.
"""

from ptxgen.diagnostics.workloads import attention, casts, llm, moe, products

WORKLOADS = casts.WORKLOADS | products.WORKLOADS | llm.WORKLOADS | attention.WORKLOADS | moe.WORKLOADS
