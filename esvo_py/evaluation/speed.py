"""Processor time of the kernels, in this process and on one thread."""

import time
from collections.abc import Sequence

import cv2
import numpy as np

from esvo_py.data import LEFT, RIGHT, Chunk, Frame
from esvo_py.io.messages import CLOUD_TYPE, EventDecoder, encode_events
from esvo_py.mapping import initialisation, matching
from esvo_py.mapping.block import LEAST_SPACING_PX, NEW_SHARE
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.surface.stage import TimeSurfaces

FLOOD_EVENTS_PER_S = 100e6
PACKET_EVENTS = 20_000


def surface_rate(rig: Rig, chunks: Sequence[Chunk]) -> float:
    """Events a second through decoding, filtering and the surfaces, with time squeezed to make a flood of them."""
    start_us, span_us = chunks[0].until_us, chunks[-1].until_us - chunks[0].until_us
    count = sum(len(chunk.left) + len(chunk.right) for chunk in chunks[1:])
    squeeze = min(count / FLOOD_EVENTS_PER_S * 1e6 / span_us, 1)
    steps = []
    for chunk in chunks[1:]:
        packets = []
        for side, events in ((LEFT, chunk.left.copy()), (RIGHT, chunk.right.copy())):
            events["t"] = (events["t"] - start_us) * squeeze
            for part in np.array_split(events, len(events) // PACKET_EVENTS + 1):
                packets.append((side, encode_events(part, rig.cameras[side].size, 0, 0)))
        steps.append((packets, int((chunk.until_us - start_us) * squeeze)))

    def seconds() -> float:
        surfaces, decoder = TimeSurfaces(rig, Settings()), EventDecoder(CLOUD_TYPE)
        began = time.thread_time()
        for packets, until_us in steps:
            for side, raw in packets:
                surfaces.add(side, decoder.decode(raw))
            list(surfaces.advance(until_us))
        return time.thread_time() - began

    return count / min(seconds() for _ in range(3))


def matching_seconds(rig: Rig, chunks: Sequence[Chunk]) -> tuple[float, float]:
    """The median time a pair of surfaces costs our block matcher with an empty map, and OpenCV's SGM.

    Both search the same disparities with 11x11 blocks. Ours matches the edges that it finds; SGM matches every pixel.
    """
    surfaces, frames = TimeSurfaces(rig, Settings()), list[Frame]()
    for chunk in chunks:
        surfaces.add(LEFT, chunk.left)
        surfaces.add(RIGHT, chunk.right)
        frames += [frame for _, frame in surfaces.advance(chunk.until_us) if frame]
    widest, most = matching.widest_disparity(rig.rectified.size[0]), round(NEW_SHARE * Settings().edge_points)
    sgm = cv2.StereoSGBM.create(0, widest // 16 * 16, 11, P1=8 * 121, P2=32 * 121, uniquenessRatio=11)
    times = []
    for frame in frames[-10:]:
        left, right = frame.left.view(np.uint8) ^ 128, frame.right.view(np.uint8) ^ 128
        began = time.thread_time()
        pixels = initialisation.fresh_edges(frame.left, LEAST_SPACING_PX, most)[:, :2].astype(np.int32)
        matching.match(frame.left, frame.right, pixels, -2, widest, 0, initialisation.PATCH_HALF_PX)
        between = time.thread_time()
        sgm.compute(left, right)
        times.append((between - began, time.thread_time() - between))
    ours, theirs = np.median(times, axis=0)
    return ours, theirs
