"""The kernels around the products of a mixture of experts: routing, the gather and the weighted sum."""
