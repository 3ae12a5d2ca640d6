"""Synthetic scenes: a ray-cast room with boxes and spheres, as depth and a shaded image."""

import numpy as np

from isp2npu.support.typing import Array


def generate_scene(
    random: np.random.Generator, height: int = 240, width: int = 320
) -> tuple[Array, Array]:
    """Return a random scene's uint16 depth in millimetres, and its uint8 grey image."""
    rows, columns = np.indices((height, width), np.float32)
    rays = np.stack([columns - width / 2, rows - height / 2, np.full_like(rows, 0.85 * width)], -1)
    rays = (
        rays / (0.85 * width) @ _make_rotation(random.uniform(-0.7, 0.7), random.uniform(-0.1, 0.5))
    )
    room = random.uniform((1.5, 1.2, 3), (4, 1.8, 9))
    depth, face_axis = _intersect_box(rays, np.zeros(3), room, inside=True)
    shade = random.uniform(0.3, 1, 3)[face_axis]
    for _ in range(random.integers(5, 14)):
        size = random.uniform(0.08, 0.6, 3)
        centre = random.uniform((-2, -0.3, 1.8), (2, room[1], room[2]))
        if random.random() < 0.3:
            distance, tone = _intersect_sphere(rays, centre, size[0])
        else:
            rotation = _make_rotation(random.uniform(0, 3), 0)
            distance, face_axis = _intersect_box(
                rays @ rotation, centre @ rotation, size, inside=False
            )
            tone = np.array([0.7, 1, 0.85])[face_axis]
        nearer = distance < depth
        depth, shade = (
            np.where(nearer, distance, depth),
            np.where(nearer, tone * random.uniform(0.15, 1), shade),
        )
    guide = shade * (240 - 8 * depth) + random.normal(0, 2, depth.shape)
    return np.rint(depth * 1000).astype(np.uint16), guide.clip(0, 255).astype(np.uint8)


def _make_rotation(yaw: float, pitch: float) -> Array:
    c, s, cp, sp = np.cos(yaw), np.sin(yaw), np.cos(pitch), np.sin(pitch)
    return np.array([[1, 0, 0], [0, cp, -sp], [0, sp, cp]]) @ [[c, 0, -s], [0, 1, 0], [s, 0, c]]


def _intersect_box(
    rays: Array, centre: Array, half_size: Array, inside: bool
) -> tuple[Array, Array]:
    """Return the distance along each ray to the box, and the normal axis of the face it hits."""
    directions = np.where(np.abs(rays) < 1e-9, 1e-9, rays)
    entry_distances, exit_distances = (
        (centre + side * np.sign(directions) * half_size) / directions for side in (-1, 1)
    )
    if inside:
        return exit_distances.min(2), exit_distances.argmin(2)
    entry = entry_distances.max(2)
    return np.where(
        (entry > 0.3) & (entry < exit_distances.min(2)), entry, np.inf
    ), entry_distances.argmax(2)


def _intersect_sphere(rays: Array, centre: Array, radius: float) -> tuple[Array, Array]:
    """Return the distance along each ray to the sphere, and the shading there."""
    squared_lengths, projections = np.square(rays).sum(2), rays @ centre
    discriminant = projections**2 - squared_lengths * (centre @ centre - radius**2)
    root = np.sqrt(discriminant.clip(0))
    hits = (discriminant > 0) & (projections > root)
    return np.where(hits, (projections - root) / squared_lengths, np.inf), 0.4 + 0.6 * root / (
        radius * squared_lengths**0.5
    )
