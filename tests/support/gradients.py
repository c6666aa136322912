"""Runs a call forward and backward, and holds its results and gradients to the bounds of docs/accuracy.md."""

import functools

import torch

import torch_fm_attn as fa
from support import assert_accurate, guarded, next_seed, on_device, uniform
from support.packing import assert_accurate_packed, attend_packed, batched, each_sequence
from torch_fm_attn._selftest.accuracy import ExpectedGradient, differentiable, expected_gradients


def differentiate(call, arguments, grad_out, grad_lse=None):
    """Gives the (out, lse) of `call(**arguments)`, and each argument's gradient by name."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in differentiable(arguments)}
    results = call(**arguments | leaves)
    used = [(result, given) for result, given in zip(results, (grad_out, grad_lse), strict=True) if given is not None]
    outputs, upstream = zip(*used, strict=True)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    return [result.detach() for result in results], dict(zip(leaves, gradients, strict=True))


def with_lse(q, k, v, **options):
    return fa.attention(q, k, v, return_lse=True, **options)


def assert_gradients_accurate(gradients, expected):
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert (gradient.shape, gradient.dtype) == (expected[name].exact.shape, expected[name].dtype), name
        error, bound = expected[name].error_of(gradient), expected[name].bound
        assert error <= bound, f"the gradient of {name} is off by {error:.2e}, and its bound is {bound:.2e}"


def upstream_for(q, v):
    """A gradient for the output and one for the lse, batched or packed."""
    return uniform(*q.shape[:-1], v.shape[-1], dtype=q.dtype), uniform(*q.shape[:3] if q.dim() == 4 else q.shape[1::-1])


def _run(call, device, q, k, v, upstream, options):
    """What is not on `device` yet goes there, guarded. It also gives the options for the reference."""
    arguments = on_device({"q": q, "k": k, "v": v} | options, device, guard=True)
    upstream = [given if given is None or given.device.type == device else guarded(given, device) for given in upstream]
    seeded = options | {"dropout_seed": next_seed(device)} if options.get("dropout_p") else options
    return *differentiate(call, arguments, *upstream), seeded


def check_gradients(device, q, k, v, upstream=None, call=with_lse, **options):
    """`upstream` is (grad_out, grad_lse), of which one may be None. Gives the gradients, on the CPU."""
    upstream = upstream or upstream_for(q, v)
    (out, lse), gradients, options = _run(call, device, q, k, v, upstream, options)
    assert_accurate(out, q, k, v, lse, **options)
    assert_gradients_accurate(gradients, expected_gradients(q, k, v, *upstream, **options))
    return {name: gradient.cpu() for name, gradient in gradients.items()}


def _joined(name, parts, tokens):
    """A packed call's expected gradient, from its sequences'. Keys past the last one get zeros."""

    def join(field):
        tensors = [getattr(part[name], field) for part in parts]
        if name == "sinks":
            return sum(tensors)
        rows = torch.cat(tensors, dim=2)[0].transpose(0, 1)
        return torch.nn.functional.pad(rows, (0, 0, 0, 0, 0, tokens - len(rows)))

    rounding = max(part[name].rounding for part in parts)
    return ExpectedGradient(join("exact"), join("plain"), parts[0][name].dtype, join("terms"), rounding)


def check_packed_gradients(device, q, k, v, query_counts, key_counts, upstream=None, call=None, **options):
    call = call or functools.partial(attend_packed, query_counts=query_counts, key_counts=key_counts)
    grad_out, grad_lse = upstream = upstream or upstream_for(q, v)
    results, gradients, options = _run(call, device, q, k, v, upstream, options)
    assert_accurate_packed(*results, q, k, v, query_counts, key_counts, **options)
    parts = [
        expected_gradients(
            *(batched(q[queries]), batched(k[keys]), batched(v[keys])),
            None if grad_out is None else batched(grad_out[queries]),
            None if grad_lse is None else grad_lse[None, :, queries],
            **own,
        )
        for queries, keys, own in each_sequence(query_counts, key_counts, options)
    ]
    assert_gradients_accurate(gradients, {name: _joined(name, parts, len(gradients[name])) for name in parts[0]})
