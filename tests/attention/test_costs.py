"""Work that must not grow faster than the problem. It is counted in bytes allocated, which no busy machine disturbs."""

import pytest
import torch
from support import make_inputs, same_bits, uniform
from support.gradients import check_gradients

import torch_fm_attn as fa


def bytes_and_calls(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = profile.events()
    return sum(max(event.self_cpu_memory_usage, 0) for event in events), sum("fm_attn" in each.name for each in events)


def windows(batch):
    qkv = [uniform(batch, 4, 2, 16, 32).requires_grad_() for _ in range(3)]
    return lambda: fa.scaled_dot_product_attention(*qkv, uniform(4, 1, 16, 16)).sum().backward()


def mapped(batch):
    qkv = [uniform(batch, 4, 2, 16, 32).requires_grad_() for _ in range(3)]
    attend = torch.vmap(fa.scaled_dot_product_attention, (0, 0, 0, None))
    return lambda: attend(*qkv, uniform(4, 1, 16, 16)).sum().backward()


@pytest.mark.parametrize("workload", [windows, mapped])
def test_several_batch_dimensions_train_in_linear_time(workload):
    (small, calls), (large, as_many_calls) = (bytes_and_calls(workload(batch)) for batch in (8, 64))
    assert large <= 9 * small and calls == as_many_calls > 0


def test_a_learned_bias_under_a_window_trains_in_linear_time():
    def workload(tokens):
        inputs, bias = make_inputs((2, 1, 8), tokens, tokens, batch=1), uniform(1, 2, 1, tokens).requires_grad_()
        return lambda: fa.attention(*inputs, mask=bias, window_size=(63, 0)).sum().backward()

    assert bytes_and_calls(workload(8192))[0] <= 4.5 * bytes_and_calls(workload(2048))[0]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 2, 1, 1200), {"window_size": (20, 0)}),
        ((1200,), {"window_size": (3, 9), "kv_len": torch.tensor([1200, 300]), "kv_start": 2, "dropout_p": 0.25}),
        ((2, 1, 1, 1200), {"window_size": (5, -1), "causal": True, "kv_len": 900}),
        ((2, 2, 1, 1), {"window_size": (5, 5), "sinks": torch.zeros(2)}),
    ],
)
@pytest.mark.long_if_simulated
def test_a_learned_bias_under_a_window_has_the_right_gradient(device, shape, options):
    check_gradients(device, *make_inputs((2, 1, 64), 600, 1200), mask=uniform(*shape), **options)


ROTARY_TABLES = {
    "halves": lambda table: table.chunk(2, -1),
    "complex": lambda table: (table[:, ::2], table[:, 1::2]),
    "unlike": lambda table: (table[:, :16].contiguous(), table[:, 16:].T.contiguous().T),
}


@pytest.mark.parametrize("layout", ROTARY_TABLES)
def test_rotary_tables_are_read_where_they_lie(device, layout):
    table, (_, k, v) = uniform(5000, 32), make_inputs((3, 3, 64), 2, 2, dtype=torch.float16)

    def appended(cosines, sines):
        caches = torch.zeros(2, 2, 3, 9, 64, dtype=torch.float16).to(device)
        fa.append_kv(*caches, k.to(device), v.to(device), 7, rotary_cos=cosines, rotary_sin=sines)
        return caches

    views = ROTARY_TABLES[layout](table.to(device))
    assert same_bits(appended(*views), appended(*(view.contiguous() for view in views)))
    assert device != "cpu" or bytes_and_calls(lambda: appended(*views))[0] < table.nbytes / 10
