"""The official archives of Open Catalyst 2020 (Chanussot et al., ACS Catal. 2021; CC BY 4.0)."""

import logging
import re
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

from nnet.console import Progress
from nnet.datasets.download import address, download, unpacking, wrong_md5
from nnet.errors import UserError
from nnet.files import atomic_folder, cache_entry, cache_folder

log = logging.getLogger(__name__)

OFFICIAL_URL = "https://dl.fbaipublicfiles.com/opencatalystproject/data"
CONVERTED_BYTES = 2600  # per structure, at OC20's mean of 78 atoms


@dataclass(frozen=True)
class Archive:
    file: str
    md5: str
    gigabytes: float
    structures: int = 0  # of raw shards, which are converted
    unpacked_gigabytes: float = 0  # of LMDBs, which are read in place
    # Only members whose names end in this pattern are unpacked. The match becomes their path in the folder.
    kept: str = r"[^/]*\.xz"


TRAINING = {
    "200k": Archive("s2ef_train_200K.tar", "f8d0909c2623a393148435dede7d3a46", 0.37, 200_000),
    "2m": Archive("s2ef_train_2M.tar", "953474cb93f0b08cdc523399f03f7c36", 3.7, 2_000_000),
    "20m": Archive("s2ef_train_20M.tar", "863bc983245ffc0285305a1850e19cf7", 37, 20_000_000),
    "all": Archive("s2ef_train_all.tar", "12a7087bfd189a06ccbec9bc7add2bcd", 242, 133_934_018),
}
VALIDATION = {
    "val_id": Archive("s2ef_val_id.tar", "f57f7f5c1302637940f2cc858e789410", 1.9, 999_866),
    "val_ood_ads": Archive("s2ef_val_ood_ads.tar", "431ab0d7557a4639605ba8b67793f053", 1.9, 999_838),
    "val_ood_cat": Archive("s2ef_val_ood_cat.tar", "532d6cd1fe541a0ddb0aa0f99962b7db", 1.9, 999_809),
    "val_ood_both": Archive("s2ef_val_ood_both.tar", "5731862978d80502bbf7017d68c2c729", 2.1, 999_944),
}
S2EF_TEST = Archive(
    "s2ef_test_lmdbs.tar.gz",
    "bcada432482f6e87b24e14b6b744992a",
    32,
    unpacked_gigabytes=446,
    kept=r"test_\w+/[\w.]+\.lmdb",
)
IS2RE = Archive(
    "is2res_train_val_test_lmdbs.tar.gz",
    "cfc04dd2f87b4102ab2f607240d25fb1",
    8.7,
    unpacked_gigabytes=104,
    kept=r"\w+/\w+/data\.lmdb",
)
REFERENCE_ENERGIES = ("oc22/oc20_ref.pkl", "043e1e0b0cce64c62f01a8563dbc3178")


def unpacked(archive: Archive) -> Path:
    """Return the folder of an archive's data, downloading and unpacking it on first use."""
    folder = cache_folder() / "oc20" / archive.file.partition(".")[0]
    with cache_entry(folder) as missing:
        if missing:
            _check_disk(archive, folder.parent)
            tar = _download(archive.file, archive.md5, folder.parent)
            with unpacking(tar), atomic_folder(folder, "unpacking") as partial:
                _unpack(archive, tar, partial)
                if not any(partial.iterdir()):
                    raise UserError(f"{tar} has none of OC20's files. Replace it, or delete it to have it downloaded.")
            tar.unlink()
    return folder


def reference_energies_file() -> Path:
    name, md5 = REFERENCE_ENERGIES
    path = cache_folder() / "oc20" / Path(name).name
    with cache_entry(path) as missing:
        return _download(name, md5, path.parent) if missing else path


def _disk_needed(archive: Archive) -> float:
    """Return the peak in gigabytes. The archive is deleted once unpacked, before any shard is converted."""
    converted = archive.structures * CONVERTED_BYTES / 1e9
    return archive.gigabytes + max(archive.gigabytes, archive.unpacked_gigabytes, converted)


def _check_disk(archive: Archive, folder: Path) -> None:
    needed = _disk_needed(archive)
    free = shutil.disk_usage(folder).free / 1e9
    copies = folder / archive.file, folder / f"{archive.file}.part"
    already_here = sum(path.stat().st_size for path in copies if path.exists()) / 1e9
    need = f"{archive.file} is a download of about {archive.gigabytes:g} GB and needs about {needed:.1f} GB of disk"
    if free + already_here < needed:
        raise UserError(f"{need}, but {folder} has {free:.1f} GB free. Set NNET_CACHE to a folder on a larger disk.")
    log.info("%s in %s (%.0f GB free).", need, folder, free)
    if archive in TRAINING.values():
        log.info("Its validation set, val_id, needs about %.1f GB more.", _disk_needed(VALIDATION["val_id"]))


def _download(name: str, md5: str, folder: Path) -> Path:
    path = folder / Path(name).name
    download(address("NNET_OC20_URL", OFFICIAL_URL, name), wrong_md5(md5), path)
    return path


def _unpack(archive: Archive, tar: Path, folder: Path) -> None:
    """Copy out the members that match `archive.kept`. Only the match is used as a path, so none leaves `folder`."""
    progress = Progress("unpacking", tar.stat().st_size, "B")
    with progress, tar.open("rb") as packed, tarfile.open(fileobj=packed) as members:
        for member in members:
            kept = re.search(rf"(?:^|/)({archive.kept})$", member.name)
            if kept and member.isfile() and (content := members.extractfile(member)):
                (folder / kept[1]).parent.mkdir(parents=True, exist_ok=True)
                with (folder / kept[1]).open("wb") as file:
                    shutil.copyfileobj(content, file)
            progress.update(packed.tell() - progress.done)
