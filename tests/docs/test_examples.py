"""Run the example that opens each how-to page: the code blocks before its first `## ` heading, in one fresh folder.

- A `python` block whose first line is a comment with a file name, `# my_config.py`, is saved under that name.
- Any other `python` block is run as a script.
- An `sh` block holds `python main.py ...` commands, one per line.
- Blocks in other languages, such as `text`, show output and are not run.

Generated data stand in for the reader's own. Each `stand_ins*.py` in this folder has a dict `STAND_INS`, from the name
of a file or folder to a function that writes it at a given path. An example gets the stand-ins whose names it contains.
"""

import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from harness import ROOT
from markdown_it import MarkdownIt

from nnet.cli.arguments import parse

PAGES = sorted((ROOT / "docs/how-to").glob("*.md"))
# These pages take a second or two, and run as written. All others are marked slow, and their runs are shortened.
QUICK = {"callbacks", "own-model", "plain-model", "python", "resume", "troubleshooting", "write-a-config"}
# One epoch of two steps ends with a validation, so later commands find a best checkpoint.
SHORTER = {
    "training": {"steps_per_epoch": 2, "max_steps": 2, "eval_steps": 1},
    "evaluation": {"eval_steps": 1},
    "relaxation": {"relaxation_steps": 3},
    "report": {"md_steps": 10},
}
TINY_ROUNDS = ["labels=8", "rounds=1", "committee=2", "committee_epochs=2", "md_steps=20", "min_atoms=8"]


def opening_example(page):
    """Return the language and the code of each block to run."""
    blocks = []
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "heading_open" and token.tag == "h2":
            break
        if token.type == "fence" and token.info in ("sh", "python"):
            blocks.append((token.info, token.content))
    return blocks


def write_stand_ins(example, folder):
    for file in sorted(Path(__file__).parent.glob("stand_ins*.py")):
        for name, write in runpy.run_path(str(file))["STAND_INS"].items():
            if any(name in code for _, code in example):
                write(folder / name)


def commands(code):
    """Yield the arguments of each `python main.py` line."""
    for line in code.replace("\\\n", " ").splitlines():
        if words := shlex.split(line, comments=True):
            assert words[:2] == ["python", "main.py"], f"not a command of nnet: {line}"
            yield words[2:]


def shortened(words):
    """Add the flags that shorten the command's mode, except those that it sets itself."""
    command = parse(words)
    flags = SHORTER.get(command.mode, {})
    if command.mode == "report" and command.config.startswith("configs/proteins/"):
        flags = {}  # it has no dynamics
    words = [*words, *TINY_ROUNDS] if "structures" in command.options else words
    return [*words, *(f"--{name}={value}" for name, value in flags.items() if name not in command.flags)]


@pytest.fixture
def without_slurm(monkeypatch):
    """Hide sbatch, so that an example's `--submit` runs here and not on the cluster of whoever runs the tests."""
    folders = [folder for folder in os.get_exec_path() if not shutil.which("sbatch", path=folder)]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))


def case(page):
    return pytest.param(page, id=page.stem, marks=() if page.stem in QUICK else pytest.mark.slow)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_how_to_page_opens_with_an_example(page):
    assert opening_example(page)


@pytest.mark.parametrize("page", [case(page) for page in PAGES])
def test_the_opening_example_runs_and_downloads_nothing(page, cli, mirror, without_slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    example, runs = opening_example(page), 0
    write_stand_ins(example, tmp_path)
    for language, code in example:
        if language == "sh":
            for words in commands(code):
                cli(*(words if page.stem in QUICK else shortened(words))).succeeded()
                runs += 1
        elif named := re.match(r"# (\S+\.py)\n", code):
            file = tmp_path / named[1]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code)
        else:
            script = tmp_path / "example_script.py"
            script.write_text(code)
            runpy.run_path(str(script), run_name="__main__")
            runs += 1
    assert runs, "the example saves files, but runs nothing"
    assert not mirror.requests
