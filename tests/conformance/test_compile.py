"""torch.library.opcheck and torch.compile."""

import pytest
import torch

from .calls import Call, Intercept
from .compare import assert_all_same_bits
from .layer import layer, layer_call
from .samples import SAMPLES, each_sample, sample

pytestmark = pytest.mark.compile


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # A cached graph would outlive a change to an op. A pool of workers takes long to start.
    with torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1):
        yield


@each_sample
def test_opcheck(rig, name, monkeypatch):
    # opcheck looks for mutation with allclose, which not every torch implements for fp8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **kw: allclose(a.float(), b.float(), **kw))

    call, registered = sample(rig, name, 6), []
    tensors = call.tensors(rig.device)
    call(tensors)  # opcheck cannot compare the poison in an output
    with Intercept(lambda op, args: registered.append((op.overload, args))):
        call(tensors)
    for overload, args in registered:
        torch.library.opcheck(overload, args)


def assert_compiles_once(rig, make_call, function, backend):
    """One graph serves several token counts, and gives the bits of the eager calls."""
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in [(37, "default"), (11, "fail_on_recompile"), (53, "fail_on_recompile")]:
        call = make_call(tokens)
        eager, traced = call.tensors(rig.device), call.tensors(rig.device)
        want = call(eager)
        call.function = compiled
        with torch.compiler.set_stance(stance):
            got = call(traced)
        assert_all_same_bits(got + traced, want + eager)


def test_a_layer_with_fused_qkv(rig):
    with torch.inference_mode():
        assert_compiles_once(rig, lambda tokens: layer_call(rig, tokens), layer, "inductor")


def test_every_sample_writes_its_arguments(rig):
    functions = [sample(rig, name, 2).function for name in SAMPLES]

    def everything(arguments):
        return [f(*args, **kwargs) for f, (args, kwargs) in zip(functions, arguments, strict=True)]

    def make_call(tokens):
        calls = [sample(rig, name, tokens) for name in SAMPLES]
        return Call(everything, [call.bind(call.args) for call in calls])

    assert_compiles_once(rig, make_call, everything, "aot_eager")
