"""The default mapper's depth: the edges of the tracker's own map, drawn into an image."""

import numpy as np

from esvo_py.data import Array, DepthImage, MapView
from esvo_py.depth.shared import depth_image, grown
from esvo_py.numerics import edges as e
from esvo_py.numerics.jit import kernel
from esvo_py.rig import Rectified

SILENT_PX = 3.0  # an edge that has moved this far across pixels without firing one is hidden, or gone
NEAR_EDGE_PX = 2  # its events fall this near an edge, given its lag and the pose's error


def map_image(view: MapView, rectified: Rectified) -> DepthImage:
    """The map's edges, but for those that the rig's motion should have made fire and did not."""
    edges, frame = view.edges, view.frame
    if frame.t_us in view.poses:
        brightest = grown(np.abs(frame.left).view(np.uint8), NEAR_EDGE_PX)
        edges = edges.compress(firing(edges, view.poses[frame.t_us][1], brightest, frame.decay_s, rectified.pinhole))
    disparity, variance = draw_edges(edges, rectified.pinhole)
    return depth_image(frame.t_us, disparity, variance, rectified)


@kernel
def firing(edges: Array, twist: Array, brightest: Array, decay_s: float, pinhole: Array) -> Array:
    """Which edges have fired within their last SILENT_PX of image motion. `brightest` is 0 to 127."""
    focal, (height, width) = pinhole[0], brightest.shape
    fired = np.empty(len(edges), np.bool_)
    for i in range(len(edges)):
        edge, flow = edges[i], 0.0
        jacobian = e.pose_jacobian(edge.x, edge.y, edge.rho, edge.nx, edge.ny, 0.0)
        for k in range(6):
            flow += focal * jacobian[k] * twist[k]
        u = min(max(round(focal * edge.x + pinhole[1]), 0), width - 1)
        v = min(max(round(focal * edge.y + pinhole[2]), 0), height - 1)
        silent_s = decay_s * np.log(127 / max(brightest[v, u], 1))
        fired[i] = silent_s * abs(flow) < SILENT_PX
    return fired


@kernel
def draw_edges(edges: Array, pinhole: Array) -> tuple[Array, Array]:
    """Disparity and its variance. An edge covers the 5 by 2 pixels that most of its events fall on; the nearer wins."""
    focal, scale, width, height = pinhole[0], pinhole[0] * pinhole[3], int(pinhole[4]), int(pinhole[5])
    disparity, variance = np.zeros((height, width), np.float32), np.zeros((height, width), np.float32)
    reach = int(e.HALF_LENGTH_PX)
    for i in range(len(edges)):
        edge = edges[i]
        for k in range(2 * (2 * reach + 1)):
            along, across = k // 2 - reach, k % 2 - 0.5
            u = round(focal * edge.x + pinhole[1] - along * edge.ny + across * edge.nx)
            v = round(focal * edge.y + pinhole[2] + along * edge.nx + across * edge.ny)
            d = scale * (edge.rho + edge.slope * along / focal)
            if 0 <= u < width and 0 <= v < height and d > disparity[v, u]:
                disparity[v, u], variance[v, u] = d, scale * scale * edge.rho_variance
    return disparity, variance
