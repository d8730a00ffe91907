"""The private names of other libraries: that they are where we think, and used in one module."""

import ast
import re

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from support import EXACT, ROOT, assert_same_experiment, train_many

from seqloom.utils import private


def test_no_other_module_reaches_into_a_library():
    trees = {path: ast.parse(path.read_bytes()) for path in (ROOT / "seqloom").rglob("*.py") if path.stem != "private"}
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for _, node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    ours |= {"_exit", "_fields"}  # both are documented
    for path, node in nodes:
        if isinstance(node, ast.Attribute) and node.attr not in ours:
            assert not re.match("_[^_]|ds_|ops$", node.attr), f"{path}, line {node.lineno}"
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not re.search(r"[. ]_[a-z]", ast.unparse(node)), f"{path}, line {node.lineno}"


def test_torchs():
    torch.manual_seed(0)
    x, grad, weight = torch.randn(40, 8, requires_grad=True), torch.randn(40, 8), torch.randn(8, requires_grad=True)
    if torch.backends.mkl.is_available():
        torch.testing.assert_close(
            private.onednn_linear(x.detach(), grad, grad[:, 0].clone()), F.linear(x, grad, grad[:, 0])
        )
    torch.testing.assert_close(private.softmax_gradient(grad, y := x.softmax(-1)), *torch.autograd.grad(y, x, grad))
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    expected = torch.autograd.grad(F.layer_norm(x, [8], weight, eps=0), (x, weight), grad)
    torch.testing.assert_close(private.layer_norm_gradients(grad, x, mean, variance.rsqrt(), weight), expected)

    output = private.addmm_relu(grad[:, 0], x, grad.T)
    torch.testing.assert_close(output, F.linear(x, grad, grad[:, 0]).relu())
    torch.testing.assert_close(private.relu_gradient(grad, y := x.relu()), *torch.autograd.grad(y, x, grad))

    values = [torch.ones(1)]
    private.foreach_add(values, [torch.tensor([3.0])])
    private.foreach_lerp(values, [torch.zeros(1)], 0.25)
    assert values == [3]
    private.foreach_mul(values, torch.tensor(4.0))
    private.foreach_div(values, torch.tensor(2.0))
    assert values == [6]
    private.foreach_copy(values, [torch.ones(1, dtype=torch.bfloat16)])
    assert values == [1]
    private.foreach_zero(values)
    assert values == [0]


def test_accelerates():
    Accelerator(mixed_precision="bf16")
    with pytest.raises(ValueError, match="already been initialized"):
        Accelerator(mixed_precision="no")
    private.forget_accelerator(AcceleratorState)
    assert Accelerator(mixed_precision="no").mixed_precision == "no"
    private.forget_accelerator(AcceleratorState)


@pytest.mark.processes
def test_deepspeeds(corpus, tmp_path):
    """A wrong place or norm would change the weights. test_strategies.py does the same on several ranks."""
    strategies = "ddp", "zero1", "zero3"
    smooth = "model.activation=gelu", "train.eps=1e-6"  # or rounding flips a ReLU, and Adam makes a whole step of it
    train_many(1, {tmp_path / name: [*corpus, *EXACT, *smooth, f"hardware.strategy={name}"] for name in strategies})
    for name in strategies[1:]:
        assert_same_experiment(tmp_path / name, tmp_path / "ddp")
