"""Checks of a trained scene model, on one thread.

few_view: the PSNR on the generated category, beside trivial predictors and with another object's views as sources.
mesh: how near an exported mesh of the CO3D copy's first sequence lies to that sequence's point cloud.
render: the time and the PSNR of the fox's test views, beside those of another checkout.
"""

import argparse
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import trimesh
from scipy.spatial import KDTree
from timing import outside_data, restart_on_one_thread

import nnet
from nnet.console import table
from nnet.datasets.scenes.episodes import SOURCE_COUNTS
from nnet.models.scenes.metrics import psnr
from nnet.models.scenes.pictures import Picture

_RENDER = """
import sys, time, numpy, nnet
model, views = nnet.load(sys.argv[1]), list(nnet.datasets.Scene(sys.argv[2], max_side=400).test)
model.predict(views[:1])
start = time.perf_counter()
rows = model.predict(views)
seconds = (time.perf_counter() - start) / len(views)
errors = [numpy.square(row["image"] - view.rgba[:, :, :3] / 255).mean() for row, view in zip(rows, views)]
print(seconds, -10 * numpy.log10(errors).mean())
"""


def few_view(arguments: argparse.Namespace) -> None:
    model = nnet.load(arguments.run)
    test = nnet.datasets.Category().test
    every = [test[number] for number in range(len(test))]
    rows = [["sources", "model", "another object's", "nearest source", "mean of sources", "mean of objects"]]
    for count in SOURCE_COUNTS:
        views: list[Any] = [view for view in every if len(view.sources) == count]
        truths = np.stack([Picture.of(view).colour for view in views])
        swapped = [replace(view, sources=views[number - 1].sources) for number, view in enumerate(views)]
        predictors: list[Any] = [
            *([row["image"] for row in model.predict(each)] for each in (views, swapped)),
            [Picture.of(view.nearest).colour for view in views],
            [np.mean([Picture.of(source).colour for source in view.sources], axis=0) for view in views],
            (truths.sum(axis=0) - truths) / (len(truths) - 1),
        ]
        rows.append([str(count), *(f"{np.mean(list(map(psnr, images, truths))):.1f}" for images in predictors)])
    print(table(rows))


def mesh(arguments: argparse.Namespace) -> None:
    truth: Any = trimesh.load(outside_data("data/scenes/co3d_layout/toytruck/1_100_1000/pointcloud.ply"))
    surface: Any = trimesh.load(arguments.run / "results/export/mesh.ply")
    cloud: Any = trimesh.load(arguments.run / "results/export/points.ply")
    rows = [["", "mean distance", "within 0.03"]]
    samples = trimesh.sample.sample_surface(surface, 100_000, seed=0)[0]
    for name, points in {"mesh": samples, "points": cloud.vertices}.items():
        distances = KDTree(points).query(truth.vertices)[0]
        rows.append([name, f"{distances.mean():.3f}", f"{(distances < 0.03).mean():.1%}"])
    print(table(rows), f"The mesh is {'' if surface.is_watertight else 'not '}watertight.", sep="\n")


def render(arguments: argparse.Namespace) -> None:
    checkouts = [Path(__file__).parents[1].resolve(), *filter(None, [arguments.against])]
    command = [sys.executable, "-c", _RENDER, arguments.run.resolve(), outside_data("data/scenes/fox")]

    def measure(checkout: Path) -> list[float]:
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        output = subprocess.check_output(command, cwd=checkout, env=environment, stderr=subprocess.DEVNULL)
        return list(map(float, output.split()[-2:]))

    rounds = [list(map(measure, checkouts)) for _ in range(3)]
    rows = [["checkout", "seconds a view", "PSNR, dB"]]
    for checkout, own in zip(checkouts, zip(*rounds, strict=True), strict=True):
        rows.append([checkout.name, f"{median(seconds for seconds, _ in own):.3f}", f"{own[0][1]:.3f}"])
    print(table(rows))


def main() -> None:
    checks = {check.__name__: check for check in (few_view, mesh, render)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=list(checks))
    parser.add_argument("run", type=Path, help="the run folder")
    parser.add_argument("--against", type=Path, help="for render: the folder of another checkout")
    arguments = parser.parse_args()
    checks[arguments.check](arguments)


if __name__ == "__main__":
    restart_on_one_thread()
    main()
