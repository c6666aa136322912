"""Runs a model with its own eager attention and with ours, and says how they compare."""

import contextlib
import copy
import re
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from support.hf import Spy
from support.tiny_models import generated_logits
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from torch_fm_attn import hf
from torch_fm_attn._compat.hf import uses_attention_interface

from .configs import tiny_config
from .inputs import guesses, padded
from .models import built, config_for, lively

STEPS = 9
FAULTS = {"WRONG", "CRASHED", "UNUSED"}


class Verdict(NamedTuple):
    word: str
    detail: str = ""
    trials: str = ""  # how many of each kind eager attention could run, and so were compared


class Trial(NamedTuple):
    run: object  # takes a model, and gives its results
    expected: list
    layers: int  # how many times a layer asked transformers for its attention function


def described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"


def verdict_on_error(error):
    is_ours = isinstance(error, ValueError) and re.search(r"fm_attn|hf\.Cache", str(error))
    return Verdict("refused" if is_ours else "CRASHED", described(error))


def _floats_in(found):
    if isinstance(found, dict):  # eager attention's weights may come back unasked
        found = [value for name, value in found.items() if not name.endswith("attentions")]
    if isinstance(found, (list, tuple)):
        return [tensor for part in found for tensor in _floats_in(part)]
    return [found] if torch.is_tensor(found) and found.is_floating_point() else []


def results(run, model):
    torch.manual_seed(0)  # some models draw noise
    return _floats_in(run(model))


def trial(run, eager):
    with mock.patch.object(
        ALL_ATTENTION_FUNCTIONS, "get_interface", wraps=ALL_ATTENTION_FUNCTIONS.get_interface
    ) as ask:
        expected = results(run, eager)
    assert expected and not any(result.isnan().any() for result in expected), "eager attention gives NaN"
    return Trial(run, expected, ask.call_count)


def forward(inputs):
    return lambda model: model(**copy.deepcopy(inputs))


def generation(inputs, make_cache=None):
    prompt = {name: given for name, given in inputs.items() if name != "decoder_input_ids"}

    def run(model):
        start = {"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}
        cache = {"past_key_values": make_cache(model.config)} if make_cache else {}
        return generated_logits(model, prompt, STEPS, **start, **cache)

    return run


def inputs_for(eager):
    """Inputs that between them run the most kinds of attention layer, and the kinds that they leave out."""
    layers = [layer for layer in eager.modules() if uses_attention_interface(type(layer))]
    ran, chosen, errors = set(), [], []
    hooks = [layer.register_forward_hook(lambda layer, *_: ran.add(type(layer).__name__)) for layer in layers]
    left_out = {type(layer).__name__ for layer in layers}
    for variants in guesses(eager):
        for inputs in variants:
            ran.clear()
            try:
                trial(forward(inputs), eager)
            except Exception as error:
                if re.search("tokens|placeholder|number of ones", str(error)):
                    continue
                errors.append(error)
            else:
                if ran & left_out or not chosen:
                    chosen.append(inputs)
                    left_out -= ran
            break
        if chosen and not left_out:
            break
    for hook in hooks:
        hook.remove()
    if not chosen:
        raise errors[0] if errors else ValueError("no number of placeholder tokens fits")
    return chosen, left_out


def verdict_on(one, model):
    try:
        with Spy() as spy:
            found = results(one.run, model)
    except Exception as error:
        return verdict_on_error(error)
    if [ours.shape for ours in found] != [exact.shape for exact in one.expected]:
        return Verdict("WRONG", "its results have other shapes")
    for ours, exact in zip(found, one.expected, strict=True):
        counts = exact.abs() < 1e30  # some models mark what they rule out
        if counts.any() and not (off := (ours - exact)[counts].abs().max()) <= 1e-3 * (
            top := exact[counts].abs().max()
        ):
            return Verdict("WRONG", f"by {off / top:.1e} of the largest result")
    calls = sum(name in ("fm_attn::attention", "fm_attn::varlen_attention") for name in spy.names)
    if calls < max(one.layers, 1):
        return Verdict("UNUSED", f"{calls} kernel calls for {one.layers} layers")
    return Verdict("matches")


def refusal_of(model_class, config):
    """Both ways to ask must agree. It needs no weights."""
    verdicts = []
    with torch.device("meta"):
        eager = built(model_class, config, "eager")
        for ask in (lambda: built(model_class, config, "fm_attn"), lambda: hf.enable(eager)):
            try:
                ask()
            except Exception as error:
                verdicts.append(verdict_on_error(error))
    if len(verdicts) == 1:
        return Verdict("CRASHED", f"only one way to ask fails: {verdicts[0].detail}")
    return min(verdicts, default=None)


def trials_of(eager, chosen):
    """Those with a stock cache or none, those with hf.Cache, and how many of each kind eager attention could run."""
    trials, with_our_cache = [trial(forward(inputs), eager) for inputs in chosen], []
    is_decoder, tried, ran = not eager.config.is_encoder_decoder, Counter(plain=len(chosen)), Counter(plain=len(chosen))
    for inputs in chosen:
        # Padding on the left would make queries that see no key, for which eager attention's result means nothing.
        if on_the_right := padded(eager, inputs, "right"):
            tried["padded"] += 1
            with contextlib.suppress(Exception):
                trials.append(trial(forward(on_the_right), eager))
                ran["padded"] += 1
        if not eager.can_generate():
            continue
        tried["generating"] += 1
        prompt = (padded(eager, inputs, "left") if is_decoder else on_the_right) or inputs
        with contextlib.suppress(Exception):
            trials.append(trial(generation(prompt), eager))
            ran["generating"] += 1
            if is_decoder:
                with_our_cache.append(trials[-1]._replace(run=generation(prompt, hf.Cache)))
    return trials, with_our_cache, ", ".join(f"{ran[kind]}/{count} {kind}" for kind, count in tried.items())


def first_failure(pairs):
    verdicts = (verdict_on(*pair) for pair in pairs)
    return next((verdict for verdict in verdicts if verdict.word != "matches"), Verdict("matches"))


def compared(eager, loaded, chosen, left_out):
    trials, with_our_cache, counts = trials_of(eager, chosen)
    enabled = hf.enable(copy.deepcopy(eager))
    loaded.load_state_dict(eager.state_dict())
    plain = first_failure([(trials[0], enabled), *((one, loaded) for one in trials)])
    cached = with_our_cache and (first_failure((one, enabled) for one in with_our_cache))
    if plain.word == "matches" and left_out:
        plain = Verdict("partly", f"no input runs {', '.join(sorted(left_out))}")
    plain = plain._replace(trials=counts)
    return [plain, cached] if cached else [plain]


@torch.no_grad()
def examine(model_type, class_name):
    """The verdict with a stock cache or none, and then that with hf.Cache if the model generates as a decoder."""
    errors = []
    for is_narrow in (True, False):
        try:
            model_class = getattr(transformers, class_name)
            config = config_for(model_class, tiny_config(model_type, is_narrow))
            if refusal := refusal_of(model_class, config):
                return [refusal]
            eager = lively(model_class, config)
            chosen, left_out = inputs_for(eager)
        except Exception as error:
            errors.append(error)
        else:
            return compared(eager, built(model_class, config, "fm_attn"), chosen, left_out)
    return [Verdict("not built", described(errors[0]))]
