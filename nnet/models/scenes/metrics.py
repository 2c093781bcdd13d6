"""Scores of one rendered image, [height, width, 3] from 0 to 1, as Implicitron defines them."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter

from nnet.models.scenes.pictures import Picture

DEPTH_BORDER = 5  # pixels
SSIM_RADIUS = 5


def psnr(image: np.ndarray, truth: np.ndarray) -> float:
    return float(-10 * np.log10(np.maximum(np.square(image.clip(0, 1) - truth).mean(), 1e-10)))


def ssim(image: np.ndarray, truth: np.ndarray) -> float:
    """Wang et al. (2004): a Gaussian window of 11 x 11 and deviation 1.5, wherever it fits, over each colour."""
    x = image.clip(0, 1).astype(float)
    y = truth.astype(float)
    blurred = gaussian_filter(np.stack([x, y, x * x + y * y, x * y]), 1.5, radius=SSIM_RADIUS, axes=(1, 2))
    x, y, squares, product = blurred[:, SSIM_RADIUS:-SSIM_RADIUS, SSIM_RADIUS:-SSIM_RADIUS]
    brightness = (2 * x * y + 0.01**2) / (x * x + y * y + 0.01**2)
    return float((brightness * (2 * (product - x * y) + 0.03**2) / (squares - x * x - y * y + 0.03**2)).mean())


def iou(mask: np.ndarray, truth: np.ndarray) -> float:
    return float((mask * truth).sum() / ((mask + truth - mask * truth).sum() + 1e-4))


def depth_error(depth: np.ndarray, truth: np.ndarray, foreground: np.ndarray) -> float | None:
    """The mean absolute error after the best scale, on the foreground where the depth is known."""
    inner = np.s_[DEPTH_BORDER:-DEPTH_BORDER, DEPTH_BORDER:-DEPTH_BORDER]
    known = (foreground & (truth > 0))[inner]
    ours = depth[inner][known].astype(float)
    theirs = truth[inner][known]
    return float(np.abs(ours * (ours @ theirs) / max(ours @ ours, 1e-12) - theirs).mean()) if known.any() else None


def scores_of(ours: Picture, truth: Picture, background: Sequence[float], masked: bool) -> dict[str, float | None]:
    """None stands where this view has no such score."""
    image = ours.over(background)
    true_image = truth.over(background)
    inside = truth.mask >= 0.5
    scores: dict[str, float | None] = {"psnr": psnr(image, true_image)}
    scores["ssim"] = ssim(image, true_image) if min(inside.shape) > 2 * SSIM_RADIUS else None
    if masked:
        scores["psnr_masked"] = psnr(ours.colour, truth.colour)
        scores["psnr_fg"] = psnr(image[inside], true_image[inside]) if inside.any() else None
        scores["iou"] = iou(ours.mask, inside)
    if ours.depth is not None and truth.depth is not None:
        scores["depth_abs_fg"] = depth_error(ours.depth, truth.depth, inside)
    return scores
