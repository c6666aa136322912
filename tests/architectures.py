"""Builds each of transformers' models at a tiny size, and looks for any that is wrong with our attention or avoids it.

python tests/architectures.py [MODEL_TYPE ...]

Each is compared with its own eager attention: with no mask, on a padded batch, and generating with a stock cache and
with ours. Every layer that asks transformers for an attention function must reach the kernels.

Each line counts the trials: "0/1 padded" means that eager attention could not run the padded batch, so it was left out.
"""

import argparse
import collections
import sys
import warnings

import transformers
from sweep.models import MODEL_TYPES, class_names
from sweep.verdicts import FAULTS, examine


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=MODEL_TYPES, metavar="MODEL_TYPE")
    model_types = parser.parse_args().model_types
    if unknown := set(model_types) - set(MODEL_TYPES):
        parser.error(f"transformers has no model type {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter(), collections.Counter()
    for model_type in model_types:
        for class_name in class_names(model_type):
            verdicts = examine(model_type, class_name)
            for count, verdict in zip(counts, verdicts, strict=False):
                count[verdict.word] += 1
            words = "".join(f"{verdict.word:10}" for verdict in verdicts)
            details = "; ".join(dict.fromkeys(verdict.detail for verdict in verdicts if verdict.detail))
            print(f"{model_type:28} {class_name:48} {words:20} {verdicts[0].trials:40} {details}".rstrip(), flush=True)
    print(
        f"transformers {transformers.__version__}\nall models:    {dict(counts[0])}\nwith hf.Cache: {dict(counts[1])}"
    )
    sys.exit(any(FAULTS & count.keys() for count in counts))


if __name__ == "__main__":
    main()
