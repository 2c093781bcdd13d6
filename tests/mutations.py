"""Damaging a valid file at random, and holding its reader to the right values or to an error of nnet's own."""

import random
import re
import shutil

import torch

import nnet

NUMBER = re.compile(r"(?<![\w.])[-+]?\d+\.\d+(?:[eEdD][-+]?\d+)?(?![\w.])")
GEOMETRY = ("atomic_numbers", "pos", "cell", "pbc")
LABELS = ("energy", "forces", "stress")


def _with_line(change):
    def mutate(text, draw):
        lines = text.splitlines(keepends=True)
        place = draw.randrange(len(lines))
        return "".join([*lines[:place], change(lines[place], draw), *lines[place + 1 :]])

    return mutate


def _overflow(text, draw):
    """Fortran prints stars for a number that does not fit its field."""
    number = draw.choice(list(NUMBER.finditer(text)))
    return text[: number.start()] + "*" * len(number[0]) + text[number.end() :]


# These must change nothing.
HARMLESS = {
    "Windows line ends": lambda text, _: text.replace("\n", "\r\n"),
    "a byte order mark": lambda text, _: "\ufeff" + text,
    "trailing spaces": lambda text, _: text.replace("\n", "  \n"),
    "blank lines at the end": lambda text, _: text + "\n\n",
}
HARMFUL = {
    "cut": lambda text, draw: text[: draw.randrange(len(text))],
    "a line lost": _with_line(lambda line, _: ""),
    "a line doubled": _with_line(lambda line, _: line * 2),
    "a blank line": _with_line(lambda line, _: "\n" + line),
    "a foreign line": _with_line(lambda line, _: "srun: Job step aborted\n" + line),
    "an overflow": _overflow,
}


def _same(sample, original):
    """A lost energy or force stops a run by name, so only a changed one counts."""
    names = [*GEOMETRY, *(name for name in LABELS if name in sample)]
    return all(name in original and torch.equal(sample[name], original[name]) for name in names)


def assert_no_silent_change(source, scratch, messages, *, file=None, rounds=90, seed=0, uncounted=None, **reading):
    """Mutate the text file `source`, or the one named `file` in that folder, and read the result each time.

    Every frame that is read must be one of the original's, in order. A lost frame or stress needs a warning, unless the
    file was cut so that what is left is a valid, shorter file. `messages` is the fixture of that name. Where a
    format does not count its rows, a file with one more or fewer is valid: `uncounted` is a text that only those have.
    """
    draw = random.Random(seed)
    originals = list(nnet.datasets.Structures(source, **reading))
    text = (source / file if file else source).read_text()
    kinds = [*HARMLESS.items(), *draw.choices(list(HARMFUL.items()), k=rounds)]
    for number, (kind, mutate) in enumerate(kinds):
        copy = scratch / f"mutation_{number}" / source.name
        copy.parent.mkdir(parents=True)
        (shutil.copytree if file else shutil.copy)(source, copy)
        mutated = copy / file if file else copy
        mutated.write_bytes(mutate(text, draw).encode())
        if uncounted and kind.startswith("a line") and mutated.read_text().count(uncounted) != text.count(uncounted):
            continue
        messages.warnings.clear()
        try:
            samples = list(nnet.datasets.Structures(copy, **reading))
        except nnet.UserError as error:
            assert kind in HARMFUL and str(copy) in str(error), f"{kind} in {mutated}: {error}"
            continue
        left = iter(originals)
        matches = [next((original for original in left if _same(sample, original)), None) for sample in samples]
        assert all(match is not None for match in matches), f"{kind} in {mutated} changed a frame"
        lost_stress = any(
            "stress" in match and "stress" not in sample for sample, match in zip(samples, matches, strict=True)
        )
        if kind in HARMLESS:
            assert [set(each.keys()) for each in samples] == [set(each.keys()) for each in originals], kind
        elif kind != "cut" and (len(samples) < len(originals) or lost_stress):
            assert messages.warnings, f"{kind} in {mutated} lost data without a warning"
