"""Prints what the C++ `producer` sends, until the stream ends."""

import numpy as np

import tensorbus

with tensorbus.connect() as bus:
    for frame in bus.channel("frames"):
        image, red = frame["image"].numpy(), frame["red"].numpy()
        relation = "a view" if np.shares_memory(image, red) else "a copy"
        print(f"frame {frame['index']}: first pixel {red[0, 0]}, red is {relation}")
