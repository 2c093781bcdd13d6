"""The reference pages against the program that they describe."""

import re

from harness import ROOT

from nnet.cli.arguments import build_parser

FLAG = re.compile(r"(?<![\w-])--?[a-z]\w*")


def test_the_command_line_reference_has_a_row_for_each_flag_of_help_and_for_no_other():
    lines = build_parser().format_help().splitlines()
    # A flag's entry begins at the second column, and two spaces part it from its description.
    in_help = {flag for line in lines if line.startswith("  -") for flag in FLAG.findall(line.split("  ")[1])}
    page = (ROOT / "docs/reference/command-line.md").read_text()
    first_cells = re.findall(r"^\| (`-.*?) \|", page, re.MULTILINE)
    assert {"-c", "--config", "--load_last"} <= in_help
    assert {flag for cell in first_cells for flag in FLAG.findall(cell)} == in_help
