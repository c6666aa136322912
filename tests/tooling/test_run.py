"""`python -m torch_fm_attn run`. Each launch takes seconds, so the quick tests check many things at once."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import venv

import pytest
from support import ROOT

from torch_fm_attn import __main__ as command_line


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder that holds the given files, with the package on its path."""

    def run(*arguments, files=(), path=(ROOT,), cwd=tmp_path):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=cwd, env=environment, input="typed", capture_output=True, text=True)

    return run


RUN = "-m", "torch_fm_attn", "run"
ATTEND = "torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 2, 9, 16))"

WHAT_PYTHON_GIVES = """
    import importlib.util, json, signal, sys, sitecustomize
    found = [bool(importlib.util.find_spec(name)) for name in ("torch", "flash_attn", "xformers")]
    handlers = [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)]
    state = [sys.argv, sys.path, __name__, __file__, list(sys.flags), sys.warnoptions, sitecustomize.OWN]
    print(json.dumps([*state, found, handlers, "torch" in sys.modules, sys.stdin.read()]))
    sys.exit(7)
"""


@pytest.mark.parametrize(
    ("options", "program"),
    [
        (["-W", "error::SyntaxWarning", "-Om"], ["app/main.py", "--quiet", "-m", "x", "--", "-h", "é b"]),
        pytest.param(["-m"], ["-m", "app.main", "--strict", "--", "--s"], marks=pytest.mark.long),
    ],
)
def test_the_program_sees_what_it_sees_under_python(python, tmp_path, options, program):
    files = {"app/main.py": WHAT_PYTHON_GIVES, "site/sitecustomize.py": "OWN = 'the hidden file ran'"}
    given = {"files": files, "path": (tmp_path / "site", ROOT)}
    plain = python(*[option.removesuffix("m") for option in options if option != "-m"], *program, **given)
    ours = python(*options, "torch_fm_attn", "run", *program, **given)
    assert (ours.returncode, json.loads(ours.stdout)) == (7, json.loads(plain.stdout))
    assert ours.stderr == "torch_fm_attn: no attention call reached it, as torch was never imported.\n"


EVERY_WAY_IN = f"""
    import importlib.util, multiprocessing, os, sys
    assert importlib.util.find_spec("flash_attn") and "torch" not in sys.modules
    os.environ["OMP_NUM_THREADS"] = "1"

    from flash_attn.layers.rotary import apply_rotary_emb
    from flash_attn.flash_attn_interface import _get_block_size_n, flash_attn_func
    import torch, xformers.ops
    from torch.nn.attention.flex_attention import flex_attention
    assert torch.get_num_threads() == 1 and not importlib.util.find_spec("flash_attn.cute")

    q = torch.randn(1, 2, 9, 16, requires_grad=True)
    expected, rows = (q.double() @ q.double().mT / 4).softmax(-1) @ q.double(), q.transpose(1, 2)
    stand_ins = flash_attn_func, xformers.ops.memory_efficient_attention
    results = [attend(rows, rows, rows).transpose(1, 2) for attend in stand_ins]
    results += [attend(q, q, q) for attend in (flex_attention, torch.nn.functional.scaled_dot_product_attention)]
    assert all(torch.allclose(result.double(), expected, atol=1e-5) for result in results)
    torch.nn.functional.scaled_dot_product_attention(*[q.double()] * 3)

    for work in (lambda: {ATTEND}, lambda: None):
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start(), child.join()
"""


def test_every_way_in_is_served_and_counted_from_a_checkout(python, tmp_path):
    """The package is found through the working directory alone, which the script's path lacks."""
    files = {"main.py": EVERY_WAY_IN}
    ran = python(*RUN, "--provide", "flash_attn,xformers", tmp_path / "main.py", files=files, path=(), cwd=ROOT)
    assert ran.returncode == 0, ran.stderr
    assert re.sub(r"process \d+", "process N", ran.stderr).splitlines() == [
        "[process N] torch_fm_attn: served 1 attention call, and 0 went to stock PyTorch",
        "torch_fm_attn: served 4 attention calls, and 1 went to stock PyTorch",
        "  1 because the dtype is torch.float64",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script to run"),
        (["-m"], "name a script to run"),
        (["absent.py"], "there is no script 'absent.py'\n"),
        (["python", "main.py"], 'Leave out "python"'),
        (["--provide", "flash_attn", "xformers", "main.py"], "with a comma"),
        (["sh"], "give its path, /"),
        (["-m", "absent.main"], "there is no module named 'absent.main'"),
        (["--provide", "flash_attn,triton", "main.py"], "'triton' is unknown: the names are flash_attn and xformers"),
        (["--loud", "main.py"], "unrecognized arguments: --loud"),
    ],
)
def test_mistakes_are_named(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["torch_fm_attn", "run", *arguments])
    monkeypatch.setattr(sys, "orig_argv", ["python", "-m", *sys.argv])
    with pytest.raises(SystemExit, match="2"):
        command_line.main()
    assert message in capsys.readouterr().err


@pytest.mark.long
def test_a_real_package_is_never_hidden_and_silence_is_explained(python):
    files = {"app/flash_attn.py": "REAL = True", "app/main.py": "import torch_fm_attn, flash_attn; flash_attn.REAL"}
    ran = python(*RUN, "--provide", "flash_attn", "app/main.py", files=files)
    assert ran.returncode == 0, ran.stderr
    assert "The usual causes" in ran.stderr and "--provide flash_attn had no effect" in ran.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "script", "hint"),
    [
        ([], "import xformers.ops", "put --provide xformers before the script."),
        (["--provide", "flash_attn"], "import flash_attn.losses", "has only its attention, and lacks that name."),
        (["--provide", "xformers"], "from xformers.ops import SwiGLU", "has only its attention, and lacks that name."),
    ],
)
def test_a_failed_import_gets_a_hint(python, options, script, hint):
    *_, outcome, last = python(*RUN, *options, "main.py", files={"main.py": script}).stderr.splitlines()
    assert outcome.endswith("before the program failed.") and last.endswith(hint)


@pytest.mark.long
def test_strict_raises_and_quiet_prints_no_summary(python):
    script = "import torch; torch.set_default_dtype(torch.float64); " + ATTEND
    ran = python(*RUN, "--strict", "--quiet", "main.py", files={"main.py": script})
    assert ran.returncode == 1 and ran.stderr.endswith("the dtype is torch.float64, and activate() is strict\n")


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_as_it_ends_python(python, number):
    ran = python(*RUN, "main.py", files={"main.py": f"import signal, torch; {ATTEND}; signal.raise_signal({number:d})"})
    assert ran.returncode == -number
    assert ("served 1 attention call" in ran.stderr) == (number == signal.SIGINT)


CHILDREN = f"""
    import multiprocessing, subprocess, sys

    def work():
        import torch
        {ATTEND}

    if __name__ == "__main__":
        for method in ("spawn", "forkserver"):
            child = multiprocessing.get_context(method).Process(target=work)
            child.start(), child.join()
        subprocess.run([sys.executable, "-c", "import main; main.work()"], check=True)
        subprocess.run(["other/bin/python", "-c", "import sys; sys.path.append('other'); import torch"], check=True)
"""


@pytest.mark.long
def test_children_inherit_it_on_the_same_interpreter_alone(python, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    ran = python(*RUN, "main.py", files={"main.py": CHILDREN, "other/torch.py": ""})
    assert ran.returncode == 0, ran.stderr
    assert "no attention call" not in ran.stderr
    assert len(re.findall(r"\[process \d+\] torch_fm_attn: served 1 attention call,", ran.stderr)) == 3


DIFFUSERS = """
    import diffusers, torch
    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "block_out_channels": [32]}
    pipeline = diffusers.DDIMPipeline(diffusers.UNet2DModel(8, **blocks), diffusers.DDIMScheduler())
    print(pipeline(num_inference_steps=3, output_type="np").images.flatten().tolist())
"""
GENERATE_BATCH = """
    import sys, torch, transformers
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if "torch_fm_attn" in sys.modules and sys.argv[1:]:
        from torch_fm_attn import hf
        hf.enable(model)
    prompts = transformers.AutoTokenizer.from_pretrained(name)(["The capital of France is", "One, two,"]).input_ids
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64, return_logprobs=True)
    results = model.generate_batch(prompts, transformers.GenerationConfig(max_new_tokens=4), sizes, progress_bar=False)
    print([chance for result in results.values() for chance in result.logprobs])
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "arguments"),
    [(DIFFUSERS, []), (GENERATE_BATCH, []), (GENERATE_BATCH, ["enabled"])],
    ids=["diffusers", "generate_batch", "generate_batch, enabled"],
)
def test_a_librarys_script_gives_what_it_gives_under_python(python, script, arguments):
    plain = python("main.py", *arguments, files={"main.py": script})
    ours = python(*RUN, "--provide", "flash_attn,xformers", "main.py", *arguments)
    assert plain.returncode == ours.returncode == 0, plain.stderr + ours.stderr
    assert json.loads(ours.stdout) == pytest.approx(json.loads(plain.stdout), abs=1e-3) != []
    assert re.search(r"served [1-9]\d+ attention calls, and 0 went", ours.stderr)
