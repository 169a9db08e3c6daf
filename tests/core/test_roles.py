"""Splitting identities into roles."""

from collections import Counter

import pytest

from cove_lightning import Verifier, hub_model, split_by_identity
from cove_lightning.core import roles


def test_a_verifier_holds_back_the_identities_that_split_by_identity_would():
    embeddings, identities = hub_model()
    verifier = Verifier.from_samples(embeddings, identities, hold_back=0.3, seed=4)
    held = split_by_identity(identities, {"held": 0.3, "rest": 0.7}, identities=identities, seed=4)["held"]
    assert set(verifier.roles["held back"]) == set(map(str, held))
    assert verifier.num_calibration == 1400


@pytest.mark.parametrize("lottery", [roles.split_keys, roles.cohort_keys])
def test_roles_are_disjoint_uniform_and_blind_to_row_order(lottery):
    identities, shares, wins = list("aaaabcdefghij"), {"first": 0.2, "second": 0.5, "third": 0.3}, Counter()
    for seed in range(500):
        split = roles.split_identities(identities, shares, seed, sort_keys=lottery)
        assert split == roles.split_identities(identities[::-1], shares, seed, sort_keys=lottery)
        assert ([len(each) for each in split.values()], len(set().union(*split.values()))) == ([2, 5, 3], 10)
        wins.update(split["first"])
    assert 70 < min(wins[name] for name in identities) <= max(wins.values()) < 130


def test_a_role_grows_until_it_has_the_rows_that_it_needs():
    split = roles.split_identities(list("abcdefghij") * 2, {"cohort": 0.1, "rest": 0.9}, 0, least_rows={"cohort": 7})
    assert [len(each) for each in split.values()] == [4, 6]
