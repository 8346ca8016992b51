"""A scoreboard's worker that crashes, hangs and succeeds. It needs no torch, so its processes start quickly."""

import os
import time


def unreliable(pipe, settings, known, cache_folder):
    for name in settings.only:
        if (key := (name, "ours", "")) not in known:
            pipe.send((key, None))
            pipe.send((key, {"error": 0.0}))
            {"crash": lambda: os._exit(7), "hang": lambda: time.sleep(600)}.get(name, list)()
            pipe.send((key, {"microseconds": 1.0}))
    pipe.send(None)


def stillborn(*_):
    os._exit(1)
