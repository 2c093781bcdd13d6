"""Proteins as training, validation and test sets."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nnet.batch_size import DEFAULT_BATCH_SIZE
from nnet.datasets.proteins import downloads
from nnet.datasets.proteins.entries import find_entries, without_duplicates
from nnet.datasets.proteins.label_columns import KINDS
from nnet.datasets.proteins.label_table import find_table, read_table
from nnet.datasets.proteins.layouts import BRANCHES, LAYOUTS, TEST_CUTOFFS, layout_of, read_layout, test_sets
from nnet.datasets.proteins.manifest import Manifest, take_share, with_splits
from nnet.datasets.proteins.protein_set import LabelColumns, ProteinSet
from nnet.errors import UserError, one_of, reading_data
from nnet.files import cache_folder
from nnet.options import earlier_run, only_help

log = logging.getLogger(__name__)

DOWNLOAD = "download"
OWN_LAYOUT = (
    "a folder of PDB or mmCIF files with a labels.csv. Its columns are file, label (several with ; between them) "
    "and, if you like, split (train, valid or test)"
)


class Proteins:
    """Protein structures with their labels, as training, validation and test sets.

    The layout is recognised from the folder. Your own data are PDB or mmCIF files with a `labels.csv`, whose columns
    are `file`, `label` and, optionally, `split`, `chain` and `cluster`. If the table has no `split`, a tenth is held
    out for validation and a tenth for testing, with similar sequences on one side.
    Samples are those of `read_protein`, with a `name` and any `labels`.

    In a config that continues a run, the constructor reads which proteins that run held out, and holds out the same
    ones even if files were added, moved or renamed. Outside a config, or with another seed, the split is drawn anew.

    Args:
        data: A folder, a table of labels, or "download" to fetch the `official` data set. Without `labelled`, any
            folder, glob, zip or tar of structures will do. With None, the first use of a set is an error.
        batch_size: The number of proteins in a global batch.
        labelled: Whether the samples have labels. Pass False for pre-training, which also trains on the structures
            that have none.
        official: The public data set that `data` holds, or that is downloaded: "ec" (Enzyme Commission numbers),
            "go" (Gene Ontology terms), "fold" (fold classes) or "alphafold" (AlphaFold DB, which has no labels).
        column: The table's column of labels. With None, it is `label`, `labels`, `class`, `classes` or `target`.
            Several columns, with commas between them, hold numbers, or else yes or no. Their cells may be empty.
        kind: What the labels are: the `"classes"` of proteins, `"numbers"` that were measured on them, or the classes
            of their `"residues"`. Those are a string with a letter each, or rows with a `chain` and a `residue`.
        unlisted: The label of the residues that such a table has no row for. By default they have none, unless the
            table has only one label.
        group_similar: Whether a split that is drawn keeps similar sequences on one side.
        branch: The branch of the Gene Ontology: "MF" (molecular function), "BP" (biological process) or "CC"
            (cellular component).
        test_cutoff: For EC and GO, the greatest sequence identity of a test chain to the training set: 0.3, 0.4,
            0.5, 0.7 or 0.95.
        species: The archives of AlphaFold DB to download: "all", or names with + between them, as in "ecoli+yeast".
        training_share: The fraction of the training set to keep, above 0 and at most 1.
        split_seed: The seed of the split, and of the choice that `training_share` makes.

    Attributes:
        training: The training set.
        validation: The validation set, or None if the table has only test rows.
        test: A dict of the test sets by name.

    Example:
        ```python
        proteins = nnet.datasets.Proteins("my_proteins/", batch_size=4)
        training_dataset = proteins.training
        evaluation_dataset = proteins.validation
        test_dataset = proteins.test
        ```
    """

    def __init__(
        self,
        data: str | Path | None,
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
        labelled: bool = True,
        official: str | None = None,
        column: str | None = None,
        kind: str = "classes",
        unlisted: str | None = None,
        group_similar: bool = True,
        branch: str = "MF",
        test_cutoff: float = 0.95,
        species: str = "all",
        training_share: float = 1.0,
        split_seed: int = 0,
    ) -> None:
        one_of("official", official, (*LAYOUTS, "alphafold", None))
        one_of("kind", kind, KINDS)
        one_of("branch", branch.upper(), BRANCHES)
        one_of("test_cutoff", test_cutoff, TEST_CUTOFFS)
        if not 0 < training_share <= 1:
            raise UserError(f"training_share is {training_share}. Give a share above 0, and at most 1.")
        self._data = data
        self._batch_size = batch_size
        self._labelled = labelled
        self._official = official
        self._columns = LabelColumns(column, kind, unlisted)
        self._kind = kind
        self._group_similar = group_similar
        self._branch = branch.upper()
        self._test_cutoff = test_cutoff
        self._species = species
        self._share = training_share
        self._seed = split_seed
        self._earlier_split = earlier_run().split
        self.training = self._set("train")
        self._only_help = only_help()

    def label_names(self) -> tuple[list[str], bool]:
        """Read the names of the labels from the data's table.

        Returns:
            The names, and whether a protein may have several (multi-label classification). Without data there are
            no names.
        """
        if not self._data or self._only_help:
            return [], False
        return list(self._manifest.labels), self._manifest.multi_label

    @property
    def _has_columns(self) -> bool:
        """Whether each label is a column of yes or no."""
        if not self._data or self._only_help:
            return False
        return any(entry.values for entries in self._manifest.sets.values() for entry in entries[:1])

    @property
    def _has_labelled_files(self) -> bool:
        """Whether there is a table to read now. The data may be gone, since a trained model predicts without them."""
        if not self._labelled or self._only_help or not self._data:
            return False
        with reading_data(self._data):
            return Path(self._data).expanduser().exists()

    @cached_property
    def validation(self) -> ProteinSet | None:
        """The validation set, or None if the table has only test rows."""
        return None if self._has_labelled_files and self._manifest.sets.keys() == {"test"} else self._set("val")

    @cached_property
    def test(self) -> dict[str, ProteinSet]:
        """The test sets by name: "test", or the three of the fold data set. The dict is empty if there are none."""
        names: Iterable[str] = ()
        if self._data and self._official in LAYOUTS:
            names = test_sets(self._official)
        elif self._has_labelled_files:
            names = self._manifest.sets
        return {name: self._set(name) for name in names if name.startswith("test")}

    def _set(self, split: str) -> ProteinSet:
        source = self._official if self._data == DOWNLOAD and self._official else self._data
        return ProteinSet(
            f"{source} ({split})", lambda: self._manifest, split, self._batch_size, self._earlier_split, self._columns
        )

    @cached_property
    def _manifest(self) -> Manifest:
        with reading_data(self._data):
            manifest = self._find()
        if not manifest.sets.get("train"):
            return manifest
        manifest = with_splits(manifest, self._seed, self._earlier_split, self._group_similar and bool(manifest.table))
        if manifest.drawn and not manifest.sets["val"]:
            raise UserError(f"{self._data} has too few structures or clusters to hold some out. Give more.")
        training = manifest.sets["train"]
        if not self._labelled:
            held = {entry.group for name, entries in manifest.sets.items() if name != "train" for entry in entries}
            training = [*training, *(entry for entry in manifest.unlabelled if entry.group not in held)]
        if self._share < 1:
            training = take_share([entry._replace(cluster="") for entry in training], self._share, self._seed)[0]
        return replace(
            manifest, sets={**manifest.sets, "train": training}, labels=manifest.labels if self._labelled else ()
        )

    def _find(self) -> Manifest:
        official = self._official
        if not self._data:
            raise UserError(f"no data. {self._data_hint()}")
        if self._data == DOWNLOAD and official == "alphafold":
            tars = downloads.downloaded_alphafold(self._species)
            return Manifest({"train": [entry for tar in tars for entry in without_duplicates(find_entries(tar))]})
        path = downloads.downloaded_layout(official) if self._data == DOWNLOAD and official else Path(self._data)
        path = path.expanduser()
        if official in LAYOUTS and (path / LAYOUTS[official][0]).is_dir():
            path /= LAYOUTS[official][0]
        if layout := layout_of(path):
            if official in LAYOUTS and layout != official:
                raise UserError(f"{path} is the data set {LAYOUTS[layout][0]}. Use configs/proteins/{layout}.py.")
            if self._kind != "classes":
                raise UserError(f"{path} is the data set {LAYOUTS[layout][0]}, whose labels are classes of proteins.")
            return read_layout(path, layout, self._branch, self._test_cutoff)
        if table := find_table(path):
            return read_table(table, self._columns.column, self._labelled, self._kind, self._columns.unlisted)
        if self._labelled:
            raise UserError(f"{path} {'has no labels' if path.exists() else 'does not exist'}. {self._data_hint()}")
        return Manifest({"train": without_duplicates(find_entries(path))})

    def _data_hint(self) -> str:
        """Say what `data=` should be, for the end of an error message."""
        layout = OWN_LAYOUT if self._labelled else "a folder, zip or tar of PDB or mmCIF files"
        if self._official in LAYOUTS:
            layout = "the folder {}, which holds {}".format(*LAYOUTS[self._official])
        if not self._official:
            return f"Pass data=FOLDER: {layout}."
        what = downloads.what_is_downloaded(self._official, self._species)
        return f"Pass data=FOLDER: {layout}. Or pass data={DOWNLOAD}, which fetches {what} into {cache_folder()}."
