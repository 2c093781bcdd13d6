"""Print the API reference, which griffe2md renders from the docstrings. `make docs` writes it to api.md."""

import re
import textwrap
from pathlib import Path

import griffe
import griffe2md

ROOT = Path(__file__).parent.parent
MODULES = ("nnet", "nnet.datasets", "nnet.models", "nnet.networks", "nnet.testing", "functions")
POSITIONAL = griffe.ParameterKind.positional_or_keyword
PARSING = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
# The filter hides every member, since `public_api` chooses those to show.
RENDERING = {"filters": ["!."], "summary": False, "show_bases": False, "line_length": 10_000}

# griffe2md writes for MkDocs, whose anchors GitHub does not have.
FOR_GITHUB = {
    r"\[([^\[\]]+)\]\(#[^)]*\)": r"\1",  # links to types and attributes
    r"</?code>": "`",
    r"DefaultBatchSize\((\d+)\)": r"\1",
    r"(?m)^- \*\*(\S+)\*\*": r"- `\1`",  # bold would garble **kwargs
    r"<details.*\n<summary>(.*)</summary>": r"**\1:**",
    r"</details>": "",
    r"\n{3,}": "\n\n",
}


def public_api() -> dict[str, list[griffe.Alias]]:
    """Return each module's public names, with the released members of a class after it."""
    loader = griffe.GriffeLoader(search_paths=[ROOT], docstring_parser="google", docstring_options=PARSING)
    loader.load("nnet")
    loader.load("functions")
    objects = loader.modules_collection
    released = re.findall(r"(?m)^([\w.]+)\.(\w+)", (ROOT / "tests/released/names.txt").read_text())
    api = {module: [] for module in MODULES}
    for module, found in api.items():
        for name in sorted(objects[module].exports, key=str.lower):
            if not (public := objects[module][name]).is_module:
                members = [
                    member for owner, member in released if objects[owner].canonical_path == public.canonical_path
                ]
                found += [public, *(public[member] for member in members)]
    return api


def complete_signature(public: griffe.Alias) -> None:
    """Give a NamedTuple its constructor, and show a default's value in place of the name of a constant."""
    if public.is_class and "NamedTuple" in map(str, public.bases):
        fields = (field for field in public.attributes.values() if "property" not in field.labels)
        parameters = (griffe.Parameter(field.name, default=field.value, kind=POSITIONAL) for field in fields)
        public.final_target["__init__"] = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
    for parameter in () if public.is_attribute else public.parameters:
        if isinstance(parameter.default, griffe.ExprName) and parameter.default.name.isupper():
            parameter.default = public.modules_collection[parameter.default.canonical_path].value


def render(public: griffe.Alias) -> str:
    complete_signature(public)
    text = griffe2md.render_object_docs(public, RENDERING | {"heading_level": 4 if public.parent.is_class else 3})
    for pattern, replacement in FOR_GITHUB.items():
        text = re.sub(pattern, replacement, text)
    signature = rf"(?m)^{public.name}\(.{{100,}}"
    wrapper = textwrap.TextWrapper(100, subsequent_indent="    ", break_on_hyphens=False)
    return re.sub(signature, lambda line: wrapper.fill(line[0]), text, count=1).strip()


def main() -> None:
    api = public_api()
    print("# API reference\n\n`make docs` generates this page from the docstrings. Edit those, not this file.\n")
    for module, found in api.items():
        names = [public for public in found if not public.parent.is_class]
        links = (f"[{public.name}](#{public.path.replace('.', '').lower()})" for public in names)
        print(f"- `{module}`: {', '.join(links)}")
    for module, found in api.items():
        print(f"\n## `{module}`")
        for public in found:
            if public.docstring or not public.is_attribute:  # a class's docstring explains its plain attributes
                print(f"\n{render(public)}")


if __name__ == "__main__":
    main()
