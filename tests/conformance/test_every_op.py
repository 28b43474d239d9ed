"""What holds for every op: any layout, no tokens, any autograd mode."""

import functools

import pytest
import torch

from .calls import use_reference
from .cases import FLOATS, INDEX_TYPES, each_float, sweep
from .compare import assert_all_same_bits
from .layouts import AWKWARD, DENSE, PADDED
from .samples import each_sample, sample


@each_sample
@each_float
def test_dtypes_and_index_types(rig, name, dtype):
    for index_type in INDEX_TYPES:
        call = sample(rig, name, 6, dtype, index_type)
        call.assert_agree(rig.run(call), rig.reference(call))


@each_sample
@sweep("token_counts", [3, 40, 300, 2100], large_above=3)
def test_awkward_layouts(rig, name, token_counts):
    """Each tensor in turn, so that a fast path which forgets to check one of them is taken."""
    for tokens in token_counts:
        dtype = rig.random.choice(FLOATS if tokens < 300 else FLOATS[:2])
        call = sample(rig, name, tokens, dtype, rig.random.choice(INDEX_TYPES))
        want, count = rig.reference(call), len(call.args)
        for layout in (PADDED, *AWKWARD):
            call.assert_agree(rig.run(call, [layout] * count), want)
            for position in (p for p, arg in enumerate(call.args) if layout.suits(arg)):
                layouts = [layout if p == position else DENSE for p in range(count)]
                call.assert_agree(rig.run(call, layouts), want)


@each_sample
@sweep("token_counts", [3, 40, 1100], large_above=3)
def test_inputs_with_a_stride_of_zero(rig, name, token_counts):
    for tokens in token_counts:
        call = sample(rig, name, tokens)
        named = call.named(call.args)
        distinct = [named[p.name] for p in call.op.parameters if p.distinct]
        for position, arg in enumerate(call.args):
            if arg.written or any(arg is each for each in distinct):
                continue
            for dim in range(arg.values.dim() - (arg.strides != "any")):
                rig.note(call, f"dimension {dim} of tensor argument {position} is broadcast")
                tensors = call.tensors(rig.device)
                tensors[position] = tensors[position].narrow(dim, 0, 1).expand(arg.values.shape)
                changed = call.with_values(position, tensors[position].contiguous())
                changed.assert_agree(call(tensors), rig.reference(changed))


@each_sample
def test_the_stride_of_a_single_row_does_not_matter(rig, name):
    call = sample(rig, name, 1)
    for stride in (0, 1, 2**40 + 1):
        tensors = call.tensors(rig.device)
        for tensor in tensors:
            dims = zip(tensor.shape, tensor.stride(), strict=True)
            tensor.as_strided_(tensor.shape, [stride if size == 1 else s for size, s in dims])
        call.assert_agree(call(tensors), rig.reference(call))


@pytest.mark.large
@each_sample
def test_the_hosts_thread_count_changes_no_bit(rig, name, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    call = sample(rig, name, 1100, torch.float32)
    runs = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        runs.append(call(call.tensors(rig.device)))
        assert_all_same_bits(runs[-1], runs[0])


@each_sample
def test_no_tokens(rig, name):
    call = sample(rig, name, 0)
    want = rig.reference(call)
    call.assert_agree(rig.run(call), want)
    call.assert_agree(call(call.tensors(rig.device)), want)  # empty tensors have null pointers here


@each_sample
def test_the_strides_of_an_empty_tensor_do_not_matter(rig, name):
    call = sample(rig, name, 0)

    def run(device):
        tensors = call.tensors(device)
        for tensor in tensors:
            if tensor.numel() == 0:
                tensor.as_strided_(tensor.shape, [2**63 - 1] * tensor.dim())
        return [each if each.numel() else each.new_empty(each.shape) for each in call(tensors)]

    want = rig.reference(call)
    call.assert_agree(run(rig.device), want)
    with use_reference():
        results = run(rig.home)
    call.assert_agree(results, want)


@each_sample
def test_inference_mode(rig, name):
    call = sample(rig, name, 3)
    want, normal = rig.reference(call), call.tensors(rig.device)
    with torch.inference_mode():
        call.assert_agree(call(call.tensors(rig.device)), want)
        call.assert_agree(call(normal), want)


@each_sample
@pytest.mark.parametrize("grad", [False, True])
def test_parameters_as_inputs(rig, name, grad):
    call = sample(rig, name, 3)
    tensors = [
        tensor if arg.written else torch.nn.Parameter(tensor, tensor.is_floating_point())
        for arg, tensor in zip(call.args, call.tensors(rig.device), strict=True)
    ]
    with torch.set_grad_enabled(grad):
        results = call(tensors)
    call.assert_agree([result.detach() for result in results], rig.reference(call))
