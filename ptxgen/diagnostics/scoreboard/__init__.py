"""`ptxgen bench --all`: every operation beside its peers in PyTorch and beside its memory floor.

`products`, `rows`, `attention` and `experts` list the cases, `measuring` checks and times them in a worker process, and
`supervising` restarts that process after a crash or a hang. `report` turns what it measured into JSON and text.
"""
