import pytest
import torch
from error_rule import assert_error_rule


@pytest.mark.parametrize("fault", [float("nan"), 1e-5])
def test_the_rule_rejects_one_wrong_element(fault):
    exact = torch.rand(100, dtype=torch.float64)
    wrong = exact.float()
    wrong[17] += fault
    with pytest.raises(AssertionError):
        assert_error_rule(wrong, exact.float(), exact)
