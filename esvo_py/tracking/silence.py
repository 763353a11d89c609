"""Turns silence into a measurement: edges that make no events are not moving across themselves.

While the image moves along one family of edges, as over tiles or past shelves, those edges are silent and the others
say nothing about motion across them. The velocity in that direction would be free to run away.
"""

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel

FAMILIES = 4  # of edges: upright, level, and the two diagonals
LEAST_EXPECTED = 12.0  # events of a family; the lack of fewer could be chance
SILENT_SHARE = 0.25  # of the expected events; differences in contrast between the families do not explain so few
MOST_EVENTS = 12.0  # a family with more is only faint, and its events measure its flow better than their number
MOST_EVENTS_PER_PX = 10.0  # that an edge makes by moving one pixel; more only say that the predicted flow is too slow
SIGMA_EVENTS = 1.0  # of one edge's count, which is mostly 0 or 1


@kernel
def silent_edges(seen: Array, counts: Array, span_s: float) -> tuple[Array, Array, float]:
    """Finds the families of PROJECTION records with far fewer events than their predicted flow would make.

    Returns those edges' indices, what their events say of their flow less the predicted one, and the standard
    deviation of that, in pixels a second.
    """
    family, flows = np.empty(len(seen), np.int64), np.zeros(len(seen))
    events, travel_px = np.zeros(FAMILIES), np.zeros(FAMILIES)
    for i in range(len(seen)):
        cosine, sine = seen[i].nx ** 2 - seen[i].ny ** 2, 2 * seen[i].nx * seen[i].ny  # of twice the normal's angle
        family[i] = 2 * (sine < -cosine) + (abs(sine) > abs(cosine))
        if seen[i].rho >= 0:
            flows[i] = seen[i].nx * seen[i].flow_u + seen[i].ny * seen[i].flow_v
            events[family[i]] += counts[i]
            travel_px[family[i]] += abs(flows[i]) * span_s
    busiest = np.argmax(events)
    events_per_px = min(events[busiest] / (travel_px[busiest] + 1e-9), MOST_EVENTS_PER_PX)
    indices, residuals, n = np.empty(len(seen), np.int64), np.empty(len(seen)), 0
    for i in range(len(seen)):
        expected = events_per_px * travel_px[family[i]]
        if flows[i] and expected > LEAST_EXPECTED and events[family[i]] < min(SILENT_SHARE * expected, MOST_EVENTS):
            indices[n], residuals[n] = i, flows[i] * (events[family[i]] / expected - 1)
            n += 1
    return indices[:n], residuals[:n], SIGMA_EVENTS / (events_per_px * span_s + 1e-9)
