"""The config and the two commands on the README's first screen."""

import shlex

from harness import ROOT, last_checkpoint
from markdown_it import MarkdownIt


def test_the_config_in_the_readme_trains_and_resumes(cli, tmp_path):
    tokens = MarkdownIt().parse((ROOT / "README.md").read_text())
    config, commands = [token.content for token in tokens if token.type == "fence"][:2]
    train, resume = [shlex.split(line.removeprefix("python main.py ")) for line in commands.splitlines()]
    name = config.splitlines()[0].removeprefix("# ")
    (tmp_path / name).write_text(config)

    cli(*train, "--max_steps", 1, "--eval_steps", 1).succeeded()
    (folder,) = tmp_path.glob("callbacks/*/my_config")
    assert last_checkpoint(folder)["step"] == 1

    cli(*resume, "--max_steps", 2).succeeded()
    assert last_checkpoint(folder)["step"] == 2
    assert not (folder / "previous").exists(), "the second command began a new run"
