"""Finds the places that look like a query, by a bag of words.

A word is a cell of a coarse grid about the camera, with a direction of edge in it. The grid stands upright and faces
the way the camera does. A second visit is never quite at the first one's pose, so the query is described from many
nearby viewpoints, and one sparse product compares them all with every place.
"""

import itertools
import math

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.geometry import rotation, transform
from esvo_py.slam import edgelets as el

CELLS_PER_DEPTH = 4.5  # a cell is the power of two, in metres, that is nearest to the typical depth over this
GRID = 32  # cells along each axis, a power of two; the grid repeats beyond them
OCTAVES = 2  # sizes of cell that have words of their own; the sizes repeat beyond them
WORDS = OCTAVES * GRID**3 * el.DIRECTIONS
MOST_EDGELETS = 250
YAWS = np.radians([0, -10, 10, -20, 20, -30, 30])  # a step moves an edgelet at the typical depth by a cell
SHIFTS = np.array(list(itertools.product((0, -1, 1), (0, -1, 1, -2, 2), (0,))))  # cells forward, left and up


def describe(edgelets: Array, depth_m: float) -> Array:
    """The distinct words of edgelets that are given in a place's frame."""
    octave = round(math.log2(depth_m / CELLS_PER_DEPTH))
    return np.unique(_words(_sample(edgelets, octave), octave, SHIFTS[:1]))


def search(edgelets: Array, depth_m: float, described: list[Array]) -> tuple[Array, Array]:
    """For each described place: its similarity to the edgelets, 0 to 1, and the guess T_place_query that gave it."""
    from scipy.sparse import csr_matrix

    # The depth of two visits differs, so both sizes of cell that the place may have are tried.
    finer = math.floor(math.log2(depth_m / CELLS_PER_DEPTH))
    views, guesses = [], []
    for octave in (finer, finer + 1):
        sample = _sample(edgelets, octave)
        for T in (transform(rotation(np.array([0, 0, yaw]))) for yaw in YAWS):
            words = np.sort(_words(el.transformed(T, sample), octave, SHIFTS))
            words[:, 1:][words[:, 1:] == words[:, :-1]] = WORDS  # a word counts once; no place has this one
            views.append(words)
            guesses.append(np.tile(T, (len(SHIFTS), 1, 1)))
            guesses[-1][:, :3, 3] = SHIFTS * 2.0**octave

    def matrix(words: Array, sizes: Array) -> csr_matrix:
        rows = np.r_[0, np.cumsum(sizes)]
        return csr_matrix((np.ones(len(words), np.float32), words, rows), (len(sizes), WORDS + 1))

    place_sizes = np.array([len(words) for words in described])
    view_sizes = np.concatenate([(words < WORDS).sum(1) for words in views])
    asked = matrix(np.concatenate(views, axis=None), np.repeat([words.shape[1] for words in views], len(SHIFTS)))
    shared = (matrix(np.concatenate(described), place_sizes) @ asked.T).toarray()
    cosines = shared / np.sqrt(np.outer(place_sizes, view_sizes).clip(1))
    return cosines.max(1), np.concatenate(guesses)[cosines.argmax(1)]


def _sample(edgelets: Array, octave: int) -> Array:
    return el.thinned(edgelets, 2.0**octave, MOST_EDGELETS)


def _words(edgelets: Array, octave: int, shifts: Array) -> Array:
    """The word of each edgelet after each shift, (shifts, edgelets)."""
    cells = np.floor(edgelets[:, el.POSITION] / 2.0**octave).astype(np.int32)
    x, y, z = (cells.T[:, None] + shifts.T[:, :, None]) & (GRID - 1)
    cell_numbers = x + GRID * y + GRID**2 * z + octave % OCTAVES * GRID**3
    return (cell_numbers * el.DIRECTIONS + el.direction_classes(edgelets[:, el.TANGENT])).astype(np.int32)
