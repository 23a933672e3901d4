import pytest
from core.support import VARIANTS
from frameworks.sharded_conversion import convert_sharded

# Their state is converted as that of AdamSN, AdamSNSM or GaLore is.
REPEATS = ("AdaGradSN", "AdaGradSNSM", "SGDSM", "GaLoreAdamW")


@pytest.mark.parametrize(
    ("name", "options"),
    [pytest.param(*case, marks=pytest.mark.slow) if case[0] in REPEATS else case for case in VARIANTS],
    ids=str,
)
def test_sharded_state_converts_as_whole_state_does(ranks, name, options):
    ranks(3).run(convert_sharded, name, options)
