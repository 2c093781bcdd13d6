import pytest

import nnet
from nnet.options import Options, options_in_force


def test_typed_options_reach_every_set_and_only_the_given_labels_become_options():
    options = Options({"train": "a.xyz", "val": "b.xyz", "test": "c.xyz", "relax": "d.xyz", "energy": "total"})
    with options_in_force(options):
        oc20 = nnet.datasets.OC20Options(energy="auto")
        training, validation, test = oc20.datasets(4)
        sets = training, validation["val"], test["test"], oc20.relaxation_dataset(4)
    assert list(options.declared) == ["data", "train", "val", "test", "energy", "relax"]
    assert [str(each.path) for each in sets] == ["a.xyz", "b.xyz", "c.xyz", "d.xyz"]
    assert [each.batch_size for each in sets] == [4, 4, 4, 32]
    assert {each.energy for each in sets} == {"total"} and not oc20.on_sample


def test_only_the_sample_has_structures_to_relax_by_default_and_not_with_total_energies():
    assert nnet.datasets.OC20Options().relaxation_dataset(4).generated
    assert nnet.datasets.OC20Options(energy="total").relaxation_dataset(4) is None
    with options_in_force(Options({"data": "200k"})):
        assert nnet.datasets.OC20Options().relaxation_dataset(4) is None


def test_an_unknown_keyword_is_refused_by_name():
    with pytest.raises(nnet.UserError, match="not 'force_key'"):
        nnet.datasets.OC20Options(force_key="F")
