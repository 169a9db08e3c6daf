"""Rules, which turn a guarantee and a calibration set into decisions. Free of NumPy, so that `--help` is quick."""

from cove_lightning.core.rules import compared
from cove_lightning.core.rules.cove import Capped, Cove, Rule

RULES: dict[str, type[Rule]] = {
    rule.name: rule
    for rule in (
        Cove,
        compared.Oracle,
        compared.UConformal,
        compared.Disjoint,
        compared.DisjointPAC,
        compared.Quantile,
        compared.Binomial,
        compared.PairConformal,
        compared.Bootstrap,
        Capped,
    )
}
RANKING_RULES = {name: rule for name, rule in RULES.items() if issubclass(rule, Cove)}
DEFAULT_RULES = (Cove.name, compared.Oracle.name, compared.Quantile.name)


def get_rule(name: str) -> type[Rule]:
    """Return the rule of a stored name. An unknown name, from a later release, gives a rule with no promise."""
    return RULES.get(name, Rule)
