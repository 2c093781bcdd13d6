"""Scores of one rendered image, [height, width, 3] from 0 to 1, as Implicitron defines them."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter

from nnet.datasets.scenes.views import View
from nnet.models.scenes.lpips import LPIPS
from nnet.models.scenes.pictures import Picture

DEPTH_BORDER = 5  # pixels
SSIM_RADIUS = 5


def psnr(image: np.ndarray, truth: np.ndarray) -> float:
    return float(-10 * np.log10(np.maximum(np.square(image.clip(0, 1) - truth).mean(), 1e-10)))


def ssim(image: np.ndarray, truth: np.ndarray, used: np.ndarray) -> float | None:
    """Wang et al. (2004): a Gaussian window of 11 x 11 and deviation 1.5, around each used pixel where it fits."""
    centres = used[SSIM_RADIUS:-SSIM_RADIUS, SSIM_RADIUS:-SSIM_RADIUS]
    if not centres.any():
        return None
    x = image.clip(0, 1).astype(float)
    y = truth.astype(float)
    blurred = gaussian_filter(np.stack([x, y, x * x + y * y, x * y]), 1.5, radius=SSIM_RADIUS, axes=(1, 2))
    x, y, squares, product = blurred[:, SSIM_RADIUS:-SSIM_RADIUS, SSIM_RADIUS:-SSIM_RADIUS]
    brightness = (2 * x * y + 0.01**2) / (x * x + y * y + 0.01**2)
    structure = (2 * (product - x * y) + 0.03**2) / (squares - x * x - y * y + 0.03**2)
    return float((brightness * structure)[centres].mean())


def iou(mask: np.ndarray, truth: np.ndarray) -> float:
    return float((mask * truth).sum() / ((mask + truth - mask * truth).sum() + 1e-4))


def depth_error(depth: np.ndarray, truth: np.ndarray, foreground: np.ndarray) -> float | None:
    """The mean absolute error after the best scale, on the foreground where the depth is known."""
    inner = np.s_[DEPTH_BORDER:-DEPTH_BORDER, DEPTH_BORDER:-DEPTH_BORDER]
    known = (foreground & (truth > 0))[inner]
    ours = depth[inner][known].astype(float)
    theirs = truth[inner][known]
    return float(np.abs(ours * (ours @ theirs) / max(ours @ ours, 1e-12) - theirs).mean()) if known.any() else None


def scores_of(
    ours: Picture, view: View, background: Sequence[float], masked: bool, lpips: LPIPS | None = None
) -> dict[str, float | None]:
    """Score a picture against a view, without the view's ignored pixels. None stands where it has no such score."""
    truth = Picture.of(view)
    used = np.ones(truth.mask.shape, dtype=bool) if view.ignored is None else ~view.ignored
    if not used.any():
        return {}
    true_image = truth.over(background)
    image = np.where(used[:, :, None], ours.over(background), true_image)
    inside = (truth.mask >= 0.5) & used
    scores: dict[str, float | None] = {"psnr": psnr(image[used], true_image[used])}
    scores["ssim"] = ssim(image, true_image, used)
    if lpips:
        scores["lpips"] = lpips(image, true_image, used)
    if masked:
        scores["psnr_masked"] = psnr(ours.colour[used], truth.colour[used])
        scores["psnr_fg"] = psnr(image[inside], true_image[inside]) if inside.any() else None
        scores["iou"] = iou(ours.mask[used], inside[used])
    if ours.depth is not None and truth.depth is not None:
        scores["depth_abs_fg"] = depth_error(ours.depth, truth.depth, inside)
        errors = np.abs(ours.surface_depth - truth.depth)[inside & (truth.depth > 0)]
        scores["depth_median_error"] = float(np.median(errors)) if len(errors) else None
    return scores
