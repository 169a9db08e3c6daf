"""The paper's hub model."""

import numpy as np

from cove_lightning.core import options

WIDTH = 64
HUB_PULL, USUAL_PULL, NOISE = 3.0, 0.6, 0.6


def hub_model(
    *, num_identities: int = 2000, samples_per_identity: int = 4, hub_share: float = 0.01, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Embeddings and identities of a population in which a few hubs lean far towards one common direction.

    Args:
        num_identities: How many identities to draw. They are i.i.d.
        samples_per_identity: How many rows each identity has.
        hub_share: The probability that an identity is a hub.
        seed: Picks the population.

    Returns:
        Float32 embeddings of shape `(rows, 64)`, and an integer identity for each row.

    >>> embeddings, identities = hub_model(num_identities=100)
    >>> embeddings.shape, identities.shape
    ((400, 64), (400,))
    """
    count = options.check_integer("num_identities", num_identities, 1)
    identities = np.repeat(np.arange(count), options.check_integer("samples_per_identity", samples_per_identity, 1))
    if not 0 <= hub_share <= 1:
        raise ValueError(f"hub_share must be from 0 to 1, found {hub_share}.")
    random = np.random.default_rng(seed)
    centres = random.normal(scale=WIDTH**-0.5, size=(count, WIDTH))
    centres[:, 0] += np.where(random.random(count) < hub_share, HUB_PULL, USUAL_PULL)
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    noise = random.normal(scale=NOISE * WIDTH**-0.5, size=(len(identities), WIDTH))
    return (centres[identities] + noise).astype(np.float32), identities
