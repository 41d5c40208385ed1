import functools

import pytest
import torch

import fp8fn
from tests import support
from tests.grouped.support import mlp_and_grads, mlp_by_expert, mlp_problem, state_for
from tests.support import FP8_RECIPES, assert_same, error


def ours(recipe, count=4):
    state = {name: state_for(recipe, count) for name in ("gate_up", "down")}
    return functools.partial(fp8fn.expert_mlp, recipe=recipe, state=state)


@pytest.mark.parametrize("k", [1, 3])
def test_without_fp8_it_is_the_loop_over_experts(k):
    problem = mlp_problem(k=k, dtype=torch.float64)
    assert_same(
        mlp_and_grads(ours("none"), *problem), mlp_and_grads(mlp_by_expert, *problem), 1e-12
    )


@pytest.mark.parametrize("recipe", FP8_RECIPES)
def test_it_is_each_experts_linear_layers_with_gradients_as_good(recipe):
    problem = mlp_problem(tokens=150)
    dense = functools.partial(fp8fn.linear, recipe=recipe, state=support.state_for(recipe))
    y, *grads = mlp_and_grads(ours(recipe), *problem)
    layered, *theirs = mlp_and_grads(functools.partial(mlp_by_expert, linear=dense), *problem)
    assert error(y, layered) < 1e-6
    for a, b, exact in zip(grads, theirs, mlp_and_grads(mlp_by_expert, *problem)[1:], strict=True):
        assert error(a, exact) < 1.5 * error(b, exact)  # one more rounding, of the residuals
    assert not grads[1][-1].any()


@pytest.mark.parametrize("argument", [0, 1, 2, 4])
def test_one_gradient_alone_is_the_same(argument):
    problem = mlp_problem()

    def gradients(argnums):
        return torch.func.grad(lambda *args: ours("rowwise")(*args).sum(), argnums)(*problem)

    assert_same(gradients(argument), gradients((0, 1, 2, 4))[min(argument, 3)])


def test_it_keeps_a_byte_for_each_element_before_the_activation_and_no_result():
    problem = [x.requires_grad_(x.is_floating_point()) for x in mlp_problem(64, 256, 128)]
    given, kept = {x.untyped_storage() for x in problem}, set()

    def note(x):
        kept.add(x.untyped_storage())
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        fp8fn.expert_mlp(*problem)
    assert 1 <= sum(x.nbytes() for x in kept - given) / (64 * 2 * (256 + 256)) < 1.1


def test_the_state_advances_for_the_experts_that_got_tokens():
    problem, state = mlp_problem(), ours("delayed").keywords["state"]
    observed = torch.func.grad(lambda s: ours("delayed")(*problem, state=s).sum())(state)
    for layer in fp8fn.update_state(state, observed).values():
        assert all(one.bins.any(1).tolist() == [True] * 3 + [False] for one in layer.values())


@pytest.mark.slow
def test_it_compiles_once_for_any_routing():
    x, gate_up, down, experts, weights = mlp_problem()
    run = functools.partial(mlp_and_grads, ours("blockwise"))
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    compiled(x, gate_up, down, experts, weights)
    with torch.compiler.set_stance("fail_on_recompile"):
        problem = x, gate_up, down, 3 - experts, weights
        assert_same(compiled(*problem), run(*problem))


def test_autocast_sets_the_results_dtype_and_not_the_gradients():
    with torch.autocast("cpu", torch.bfloat16):
        y, *grads = mlp_and_grads(ours("rowwise"), *mlp_problem())
    assert (y.dtype, {grad.dtype for grad in grads}) == (torch.bfloat16, {torch.float32})


@pytest.mark.parametrize(
    ("index", "change", "kind", "message"),
    [
        (3, lambda x: x + 2, ValueError, "indices from 0 to 3"),
        (3, lambda x: x - 1, ValueError, "indices from 0 to 3"),
        (3, lambda x: x.float(), TypeError, "experts must be a tensor of integers"),
        (4, lambda x: x[:, :1], ValueError, r"must be \[T, k\]"),
        (2, lambda x: x.mT, ValueError, r"down \[E, H, I\]"),
    ],
)
def test_bad_arguments_are_named(index, change, kind, message):
    problem = list(mlp_problem())
    problem[index] = change(problem[index])
    with pytest.raises(kind, match=message):
        fp8fn.expert_mlp(*problem)
