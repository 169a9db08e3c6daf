import runpy

import numpy as np
from support import ROOT

from cove_lightning.core.scoring import exact


def test_faiss_gives_the_gallerys_matches_but_for_those_within_rounding_of_the_threshold():
    names = runpy.run_path(str(ROOT / "gallery" / "faiss_index.py"), run_name="__main__")
    service, served = names["service"], np.array(names["found"])
    own = service.gallery.search(names["probes"])
    differ = served != np.array(own.identities)
    assert set(served[differ]) <= {None}
    assert (abs(own.scores.numpy()[differ] - service.threshold) <= 2 * exact.rounding_margin(64)).all()
    assert names["right"] > 0.9
    assert 0 < names["false"] < 0.03
