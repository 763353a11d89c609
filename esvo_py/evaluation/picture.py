"""One picture of a run: the path in the map, a time surface and a depth image."""

from pathlib import Path

import cv2
import numpy as np
from scipy.spatial import KDTree

from esvo_py.data import Array
from esvo_py.evaluation.outcome import DARK, Outcome, colours, depth_image, depth_range, load_outcome, surface_image
from esvo_py.io.results import replacing

HEIGHT, PLAN_WIDTH, SIDE_WIDTH, GAP, CAPTION = 720, 820, 496, 4, 36
WHITE, GREY, ORANGE, PINK = (245, 245, 245), (150, 140, 135), (40, 140, 255), (160, 60, 255)
PITCH = np.radians(42)  # by which a dense map is looked down on
LIGHT = np.array([-0.5, 0.45, 0.74])  # towards the lamp, in the view's axes
FACING_AWAY = -0.1  # a surface whose normal points towards the viewer by less than this is left out


def write_picture(folder: Path, truth: Array | None, path: Path) -> None:
    """A PNG of the results in `folder`, against the TUM rows `truth`."""
    outcome = load_outcome(folder, truth)
    picture = _plan(outcome)
    title = "Map and path" if len(outcome.normals) else "Map and path from above"
    if score := outcome.score:
        title += f": {100 * score.ate_m:.1f} cm of error over {score.path_m:.1f} m"
    _caption(picture, title)
    if outcome.moments:
        later = outcome.moments[1:] or outcome.moments  # the first has no map yet
        moment = max(later, key=lambda moment: np.count_nonzero(moment.depth > 0))
        near, far = depth_range([moment.depth])
        depth = _panel(depth_image(moment.depth, near, far), f"Depth: red {near:.1f} m, blue {far:.1f} m")
        side = np.vstack([_panel(surface_image(moment.surfaces[0]), "Time surface"), depth])
        picture = np.hstack([picture, side])
    with replacing(path) as file:
        file.write(cv2.imencode(".png", picture, (cv2.IMWRITE_PNG_COMPRESSION, 6))[1].tobytes())


def _plan(outcome: Outcome) -> Array:
    """A parallel projection: from straight above or, if the map has surfaces, from above and behind the camera."""
    image: Array = np.full((HEIGHT, PLAN_WIDTH, 3), DARK, np.uint8)
    R_view = _oblique(outcome) if len(outcome.normals) else np.eye(3)
    points = outcome.points @ R_view.T
    bulk = np.percentile(points, (1, 99), axis=0) if len(points) else points
    shown = np.vstack([outcome.path @ R_view.T, outcome.true_path @ R_view.T, bulk])[:, :2]
    if not len(shown):
        return image
    scale = 0.86 * np.min((PLAN_WIDTH, HEIGHT) / np.maximum(np.ptp(shown, axis=0), 0.1))
    centre = (shown.min(0) + shown.max(0)) / 2

    def pixels(positions: Array) -> Array:
        """In sixteenths, as OpenCV's drawing takes them with a shift of 4."""
        exact = (positions @ R_view[:2].T - centre) * (scale, -scale) + (PLAN_WIDTH / 2, (HEIGHT + CAPTION) / 2)
        return np.rint(16 * exact.clip(-1e4, 1e4)).astype(np.int32)

    if len(points):
        order, heights = np.argsort(points[:, 2]), outcome.points[:, 2]  # the nearest are drawn last
        tints = colours(np.interp(heights[order], np.percentile(heights, (1, 99)), (0.1, 0.65)))
        places = pixels(outcome.points[order])
        if len(outcome.normals):
            spacing_m = np.median(KDTree(points).query(points[::20], [3])[0].clip(max=1))
            _surfaces(image, places, tints, outcome.normals[order] @ R_view.T, 0.8 * spacing_m * scale)
        else:
            image = _dots(image, places // 16, tints)

    lines = ("truth", outcome.true_path, WHITE, 7), ("estimate", outcome.path, ORANGE, 2)
    for row, (name, positions, colour, width) in enumerate(lines):
        if len(positions):
            cv2.polylines(image, [pixels(positions)], False, colour, width, cv2.LINE_AA, 4)
            y = HEIGHT - 50 + 26 * row
            cv2.line(image, (18, y), (48, y), colour, width, cv2.LINE_AA)
            _text(image, name, (60, y + 6))
    for ends in outcome.loops:
        camera, place = pixels(ends).tolist()
        cv2.line(image, camera, place, PINK, 2, cv2.LINE_AA, 4)
        cv2.circle(image, camera, 16 * 6, PINK, cv2.FILLED, cv2.LINE_AA, 4)
    if len(outcome.loops):
        cv2.circle(image, (33, HEIGHT - 76), 6, PINK, cv2.FILLED, cv2.LINE_AA)
        _text(image, "loop closed", (60, HEIGHT - 70))
    metres = 10 ** np.floor(np.log10(250 / scale))
    left = PLAN_WIDTH - 20 - round(metres * scale)
    cv2.line(image, (left, HEIGHT - 20), (PLAN_WIDTH - 20, HEIGHT - 20), GREY, 2)
    _text(image, f"{metres:g} m", (min(left, PLAN_WIDTH - 80), HEIGHT - 30))
    return image


def _oblique(outcome: Outcome) -> Array:
    """The rotation into a view that faces most of the upright surfaces. Its z axis points at the viewer."""
    yaw = np.arctan2(*outcome.normals[:, 1::-1].sum(0)) + np.radians(25)  # a little aside, so that corners show
    towards = np.array([np.cos(PITCH) * np.cos(yaw), np.cos(PITCH) * np.sin(yaw), np.sin(PITCH)])
    right = np.array([-np.sin(yaw), np.cos(yaw), 0])
    return np.array([right, np.cross(towards, right), towards])


def _surfaces(image: Array, places: Array, tints: Array, normals: Array, radius_px: float) -> None:
    """Lit discs at `places`, in sixteenths of a pixel. Walls that face away are left out, so that one can look in."""
    lit = tints * (0.35 + 0.65 * (normals @ LIGHT).clip(0))[:, None]
    facing, radius = normals[:, 2] > FACING_AWAY, round(16 * np.clip(radius_px, 1, 10))
    for place, colour in zip(places[facing].tolist(), lit[facing].tolist()):
        cv2.circle(image, place, radius, colour, cv2.FILLED, cv2.LINE_AA, 4)


def _dots(image: Array, places: Array, tints: Array) -> Array:
    dots, (u, v) = np.zeros_like(image), places.T
    inside = (u >= 0) & (u < PLAN_WIDTH) & (v >= 0) & (v < HEIGHT)
    dots[v[inside], u[inside]] = tints[inside]
    glow = np.clip(20_000 / len(places), 1, 4)  # a sparse map needs bolder dots
    return cv2.add(image, cv2.addWeighted(dots, 0.5, cv2.GaussianBlur(dots, (0, 0), 0.8), glow, 0))


def _panel(image: Array, caption: str) -> Array:
    """The image fitted into half of the side column."""
    panel = np.full((HEIGHT // 2, SIDE_WIDTH + GAP, 3), DARK, np.uint8)
    zoom = min(SIDE_WIDTH / image.shape[1], (len(panel) - CAPTION) / image.shape[0])
    width, height = int(zoom * image.shape[1]), int(zoom * image.shape[0])
    left, top = GAP + (SIDE_WIDTH - width) // 2, (len(panel) + CAPTION - height) // 2
    panel[top : top + height, left : left + width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_CUBIC)
    _caption(panel, caption)
    panel[:, :GAP] = 0
    return panel


def _caption(image: Array, text: str) -> None:
    image[:CAPTION] = 8
    _text(image, text, (16, 24))


def _text(image: Array, text: str, place: tuple[int, int]) -> None:
    cv2.putText(image, text, place, cv2.FONT_HERSHEY_SIMPLEX, 0.6, WHITE, 1, cv2.LINE_AA)
