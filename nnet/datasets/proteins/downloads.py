"""The archives that GearNet's authors trained on, with the checksums that they give."""

import zipfile
from pathlib import Path

from nnet.datasets.download import address, download, unpacking, wrong_md5
from nnet.datasets.proteins.layouts import LAYOUTS
from nnet.errors import UserError, suggestion
from nnet.files import atomic_folder, cache_entry, cache_folder

MIRROR = "NNET_PROTEINS_URL"
ZENODO = {  # the record, and the MD5 of its zip
    "ec": (6622158, "33f799065f8ad75f87b709a87293bc65"),
    "go": (6622158, "376be1f088cd1fe720e1eaafb701b5cb"),
    "fold": (7593591, "7b052a94afa4c66f9bebeb9efd769186"),
}
ALPHAFOLD_URL = "https://ftp.ebi.ac.uk/pub/databases/alphafold/v2"
ALPHAFOLD = {
    "UP000006548_3702_ARATH_v2.tar": "4cd5f596ebfc3d45d9f6b647dc5684af",
    "UP000001940_6239_CAEEL_v2.tar": "b89bee5507f78f971417cc8fd75b40f7",
    "UP000000559_237561_CANAL_v2.tar": "a6459a1f1a0a22fbf25f1c05c2889ae3",
    "UP000000437_7955_DANRE_v2.tar": "24dfba8ab93dbf3f51e7db6b912dd6b4",
    "UP000002195_44689_DICDI_v2.tar": "6b81b3086ed9e57e04a54f148ecf974c",
    "UP000000803_7227_DROME_v2.tar": "a50f4fd9f581c89e79e1b2857e54b786",
    "UP000000625_83333_ECOLI_v2.tar": "fdd16245769bf1f7d91a0e285ac00e52",
    "UP000008827_3847_SOYBN_v2.tar": "66b9750c511182bc5f8ee71fe2ab2a17",
    "UP000005640_9606_HUMAN_v2.tar": "5dadeb5aac704025cac33f7557794858",
    "UP000008153_5671_LEIIN_v2.tar": "99b22e0f050d845782d914becbfe4d2f",
    "UP000000805_243232_METJA_v2.tar": "da938dfae4fabf6e144f4b5ede5885ec",
    "UP000000589_10090_MOUSE_v2.tar": "2003c09d437cfb4093552c588a33e06d",
    "UP000001584_83332_MYCTU_v2.tar": "fba59f386cfa33af3f70ae664b7feac0",
    "UP000059680_39947_ORYSJ_v2.tar": "d7a1a6c02213754ee1a1ffb3b41ad4ba",
    "UP000001450_36329_PLAF7_v2.tar": "8a0e8deadffec2aba3b7edd6534b7481",
    "UP000002494_10116_RAT_v2.tar": "1854d0bbcf819de1de7b0cfdb6d32b2e",
    "UP000002311_559292_YEAST_v2.tar": "d9720e3809db6916405db096b520c236",
    "UP000002485_284812_SCHPO_v2.tar": "6b918e9e4d645b12a80468bcea805f1f",
    "UP000008816_93061_STAA8_v2.tar": "ed0eefe927eb8c3b81cf87eaabbb8d6e",
    "UP000002296_353153_TRYCC_v2.tar": "051369e0dc8fed4798c8b2c68e6cbe2e",
    "UP000007305_4577_MAIZE_v2.tar": "b05ff57164167851651c625dca66ed28",
    "swissprot_pdb_v2.tar": "68e7a6e57bd43cb52e344b3190073387",
}
SPECIES = {name.split("_")[2 if name.startswith("UP") else 0].lower(): name for name in ALPHAFOLD}


def zenodo_url(layout: str) -> str:
    return address(MIRROR, f"https://zenodo.org/record/{ZENODO[layout][0]}/files", f"{LAYOUTS[layout][0]}.zip")


def what_is_downloaded(official: str, species: str) -> str:
    """Describe, for a message, what `data=download` would fetch."""
    if official != "alphafold":
        return zenodo_url(official)
    names = _tars(species)
    every = f"all {len(names)} archives of AlphaFold DB (805,000 structures; species= chooses fewer)"
    return f"{every if len(names) == len(ALPHAFOLD) else ', '.join(names)} from {address(MIRROR, ALPHAFOLD_URL, '')}"


def downloaded_layout(layout: str) -> Path:
    folder = cache_folder() / "proteins" / LAYOUTS[layout][0]
    with cache_entry(folder) as missing:
        if missing:
            packed = folder.with_suffix(".zip")
            download(zenodo_url(layout), wrong_md5(ZENODO[layout][1]), packed)
            with unpacking(packed), atomic_folder(folder, "unpacking") as partial, zipfile.ZipFile(packed) as archive:
                archive.extractall(partial.parent)  # the zip holds one folder, which has the name of `partial`
                if not (partial / LAYOUTS[layout][1]).is_file():
                    raise UserError(
                        f"{packed} has no {'/'.join(LAYOUTS[layout])}. Replace it, or delete it to have it downloaded."
                    )
            packed.unlink()
    return folder


def downloaded_alphafold(species: str) -> list[Path]:
    paths = [cache_folder() / "proteins" / "alphafold" / name for name in _tars(species)]
    for path in paths:
        # The user may have put the tar there, so a marker records that its checksum was compared.
        checked = path.with_suffix(".checked")
        with cache_entry(checked) as missing:
            if missing or not path.exists():
                download(address(MIRROR, ALPHAFOLD_URL, path.name), wrong_md5(ALPHAFOLD[path.name]), path)
                checked.touch()
    return paths


def _tars(species: str) -> list[str]:
    names = list(SPECIES) if species.lower() == "all" else species.lower().replace("+", " ").replace(",", " ").split()
    if unknown := [name for name in names if name not in SPECIES]:
        raise UserError(
            f"no species '{unknown[0]}'.{suggestion(unknown[0], SPECIES)} Give all, or some of these with + between "
            f"them: {', '.join(SPECIES)}."
        )
    return [tar for name, tar in SPECIES.items() if name in names]
