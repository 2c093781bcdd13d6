"""Where the parts of OC20 are: under official names, in the official folders, or among a user's own files."""

import glob
import re
from pathlib import Path

from nnet.datasets.atoms.discovery import entries_of, is_companion
from nnet.datasets.atoms.oc20 import download
from nnet.datasets.atoms.oc20.generated import sample_folder

Place = str | Path  # a file, a folder, a glob, or a name such as "200k" or "val_id"

PARTS = ("id", "ood_ads", "ood_cat", "ood_both")
SAMPLE = "sample"
OFFICIAL = "official"
IS2RE_SIZES = ("10k", "100k", "all")
# Names of files and folders that must not be trained on.
HELD_BACK = re.compile(r"(val|valid|validation|test)($|[._-])", re.IGNORECASE)
_PART = re.compile(rf"(val|test)_({'|'.join(PARTS)})", re.IGNORECASE)
_NAMES = {
    "train": re.compile(r"train(ing)?($|[._-])"),
    "val": re.compile(r"val(id|idation)?($|\.)"),
    "test": re.compile(r"test($|\.)"),
}


def official_name(place: Place) -> str:
    """Return the text to look up among official names. A file or folder of that name wins."""
    return "" if Path(place).exists() else str(place).lower()


def is_official_size(place: Place, task: str) -> bool:
    return official_name(place) in (download.TRAINING if task == "s2ef" else IS2RE_SIZES)


def is_official_part(place: Place) -> bool:
    return _PART.fullmatch(official_name(place)) is not None


def fetch(place: Place, task: str, split: str) -> Place:
    """Return the path of a place's files. An official set is downloaded first, and the sample is generated."""
    name = official_name(place)
    if place == SAMPLE:
        return sample_folder(task, "train" if split == "train" else "val")
    if not (is_official_size(place, task) or is_official_part(place)):
        return place
    if task == "is2re":
        return download.unpacked(download.IS2RE) / (f"{name}/train" if name in IS2RE_SIZES else f"all/{name}")
    if name.startswith("test"):
        return download.unpacked(download.S2EF_TEST) / name
    return download.unpacked((download.TRAINING | download.VALIDATION)[name])


def part_named_by(place: Place) -> str | None:
    """Return "ood_ads" for "test_ood_ads", "all/test_ood_ads/data.lmdb" or "val_ood_ads.extxyz"."""
    path = Path(place).absolute()
    names = [path.name, path.parent.name] if path.is_file() or "*" in path.name else [path.name]
    for name in names:
        if match := _PART.match(name):
            return match[2].lower()
    return None


def parts_in(place: Place, task: str, split: str) -> dict[str, Place]:
    """Return those of the four validation or test parts that a place has, by name."""
    names = [f"{split}_{part}" for part in PARTS]
    if official_name(place) == OFFICIAL or (task == "is2re" and is_official_size(place, task)):
        return {name: name for name in names}
    folder = Path(place).expanduser()
    # In the official layout, 10k/train goes with all/val_id.
    for parent in (folder, folder / "train/../../all"):
        if found := {name: parent / name for name in names if (parent / name).is_dir()}:
            return {name: path.resolve() if ".." in path.parts else path for name, path in found.items()}
    return {}


def split_of(data: Place, task: str, split: str) -> Place | None:
    """Return where `data` has a split, or None if it has none. Of OC20's four parts, that is the in-domain one."""
    if data == SAMPLE:
        return None if split == "test" else data
    if is_official_size(data, task):
        return {"train": data, "val": "val_id"}.get(split)
    folder = Path(data).expanduser()
    if (folder / split).is_dir():
        return folder / split
    if split != "train" and (first := parts_in(data, task, split).get(f"{split}_id")):
        return first
    if not (files := named(folder, _NAMES[split])):
        return None
    if len(files) == 1:
        return files[0]
    prefix = "train" if split == "train" else files[0].name.split(".")[0] + "."
    return f"{glob.escape(str(folder))}/{prefix}*"


def named(folder: Place, pattern: re.Pattern[str]) -> list[Path]:
    """Return the data files and folders in a folder whose names start with a match of `pattern`."""
    return [path for path in entries_of(folder) if pattern.match(path.name) and not is_companion(path)]
