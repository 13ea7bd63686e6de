"""The functions for a training loop bring nothing but torch and NumPy into the process."""

import sys

from gradclock.checks.builders import CODE
from gradclock.methods.catalogue import SHIPPED
from support import shell

PROGRAM = """
import sys, torch, torch._dynamo
before = set(sys.modules)
import gradclock
model, data = torch.nn.Linear(3, 2), (torch.randn(4, 3), torch.randn(4, 2))
for make in (gradclock.clipped_sum, gradclock.per_sample, gradclock.gradient):
    make(model, torch.nn.MSELoss())(*data)
gradclock.jacobian(model)(data[0])
new = {name.partition(".")[0] for name in sys.modules.keys() - before}
print(*sorted(new - sys.stdlib_module_names - {name.partition(".")[0] for name in before}))
"""


def test_it_imports_no_other_library():
    assert shell(sys.executable, "-c", PROGRAM).stdout.split() == ["gradclock"]


def test_each_shipped_method_has_code_and_all_code_has_a_method():
    assert {method.shipped for method in SHIPPED} == CODE.keys()
