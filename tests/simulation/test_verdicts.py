"""No verdict of the report passes on numbers that are not finite."""

import numpy as np
import pytest

from nnet.inference import html
from nnet.inference.curves import curves
from nnet.simulation.report import errors


def compared_frames():
    frames = []
    for number in range(8):
        labels = [np.random.default_rng(number).normal(size=shape) for shape in ((1,), (2, 3), (9,))]
        pairs = [np.array([each, each + 1e-4]) for each in labels]
        frames.append(errors.ComparedFrame("val", f"frame {number}", "ab"[number % 2], 2, np.array([1, 8]), *pairs))
    return frames


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize(("label", "value"), [("forces", np.nan), ("forces", np.inf), ("energy", np.nan)])
def test_one_prediction_that_is_not_finite_fails_and_is_named(label, value):
    checks = [errors.worst_frames, errors.by_config_type, errors.parity]
    if label == "forces":
        checks.append(errors.by_element)
    frames = compared_frames()
    assert {check(frames).verdict for check in checks} == {"pass"}
    getattr(frames[5], label)[1, 0] = value
    sections = [check(frames) for check in checks]
    assert {section.verdict for section in sections} == {"fail"}
    assert sections[0].table[1][0] == "frame 5" and "not finite for b." in sections[1].finding
    assert "not finite for 1 of 8 frames" in html.render("Report", [], sections)


def test_a_curve_that_ends_in_nan_has_not_levelled_off():
    records = [{"split": "val", "step": step, "samples": 4, "forces_mae": 0.1} for step in range(50, 300, 50)]
    assert curves(records, 250, 250).verdict == "pass"
    records[-1]["forces_mae"] = None
    assert curves(records, 250, 250).verdict == "fail"


def test_a_poor_stress_alone_calls_for_caution():
    frames = compared_frames()
    for frame in frames:
        frame.stress[1] *= 1.5
    section = errors.parity(frames)
    assert section.verdict == "caution" and "GPa" in section.finding
