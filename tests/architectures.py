"""Builds each of transformers' causal LMs at a tiny size, and looks for any that is silently wrong with our attention.

python tests/architectures.py [MODEL_TYPE ...]

Each is compared with its own eager attention: on a padded batch, then generating with a stock cache and with ours.
"""

import argparse
import collections
import copy
import sys
import warnings

import torch
import transformers
from support.tiny_models import generated_logits, left_padded, tiny_config, tiny_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from torch_fm_attn import hf

MOST_PARAMETERS = 60e6
STEPS = 9


def last_line(error):
    return f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:110]}"


def verdict_on(run, expected):
    try:
        logits = run()
    except Exception as error:
        return "refused" if "fm_attn" in str(error) or "hf.Cache" in str(error) else "CRASHED", last_line(error)
    difference = (logits - expected).abs().max() / expected.abs().max()
    return ("matches", "") if difference <= 1e-3 else ("WRONG", f"by {difference:.1e} of the largest logit")


def examine(model_type):
    """The verdicts without hf.Cache and with it."""
    inputs = left_padded(11)
    real = inputs["attention_mask"].bool()
    try:
        with torch.device("meta"):
            parameters = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type)).num_parameters()
        if parameters > MOST_PARAMETERS:
            return [("not built", f"{parameters} parameters")] * 2
        eager = tiny_model(model_type)
        prefilled, generated = eager(**inputs).logits[real], generated_logits(eager, inputs, STEPS)
        assert prefilled.isfinite().all() and generated.isfinite().all(), "eager attention gives NaN"
    except Exception as error:
        return [("not built", last_line(error))] * 2

    def loaded():
        return tiny_model(model_type, "fm_attn")

    def with_our_cache():
        model = hf.enable(copy.deepcopy(eager))
        return generated_logits(model, inputs, STEPS, past_key_values=hf.Cache(model.config))

    plain = verdict_on(lambda: loaded()(**inputs).logits[real], prefilled)
    if plain[0] == "matches":
        plain = verdict_on(lambda: generated_logits(loaded(), inputs, STEPS), generated)
    return plain, verdict_on(with_our_cache, generated) if plain[0] == "matches" else plain


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter(), collections.Counter()
    for model_type in parser.parse_args().model_types:
        with torch.no_grad():
            verdicts = examine(model_type)
        for count, (verdict, _) in zip(counts, verdicts, strict=True):
            count[verdict] += 1
        print(f"{model_type:28} {verdicts[0][0]:10} {verdicts[1][0]:10} {verdicts[1][1]}", flush=True)
    print(f"transformers {transformers.__version__}\nstock cache: {dict(counts[0])}\nhf.Cache:    {dict(counts[1])}")
    sys.exit(any(count["WRONG"] or count["CRASHED"] for count in counts))


if __name__ == "__main__":
    main()
