"""The command's step with the Triton kernels in the interpreter, against the CPU's route."""

import pytest
import torch
import torch.nn.functional as F

from fp8fn import parallel
from fp8fn.cli import step
from fp8fn.cli.batches import Batch
from fp8fn.kernels import targets
from fp8fn.optim._presets import preset
from tests.kernels.attention_rules import stand_ins
from tests.kernels.gemm_rules import Gemm
from tests.support import tiny_llama


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs this route itself")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize("recipe", ["none", "delayed", "rowwise", "blockwise", "mxfp8"])
def test_a_tiny_model_has_the_losses_of_the_cpu_route(recipe, monkeypatch):
    module, tokens = tiny_llama(num_hidden_layers=1), torch.randint(64, (2, 9))
    packed = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]] * 2)

    def losses():
        model = parallel.parallelize(module, parallel.make_mesh(dp=1), recipe, skip="lm_head")
        optimizer = preset("adamw", module, lambda updates: 0.005 * (updates + 1))
        params, state = model.init()
        now = step.Training(params, state, optimizer.init(params))
        run, found = step.Step(model, optimizer), []
        for positions in (None, packed, None):
            now, figures = run(now, Batch(tokens[:, :-1], tokens[:, 1:], positions))
            found.append(float(figures["loss"]))
        return found

    expected = losses()
    monkeypatch.setattr(F, "scaled_mm", gemm := Gemm(90))
    with stand_ins(targets.nvidia(90)), targets.assume(targets.nvidia(90)):
        assert losses() == pytest.approx(expected, rel=1e-3)
    assert expected[2] < 0.95 * expected[0]
    assert bool(gemm.calls) == (recipe not in ("none", "mxfp8"))  # that has the Triton GEMM
