# This workflow has never run: the project has no Mac and no runner. It has only been linted, with actionlint.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  apple-silicon:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: macos-15, torch: "2.11" }
          - { runner: macos-26, torch: "2.16" }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      PYTHONPATH: ${{ github.workspace }}
    steps:
      - uses: actions/checkout@v5

      - name: Set up as a user does
        run: |
          make .venv/test-installed
          .venv/bin/pip install -r requirements/apple-link-torch-${{ matrix.torch }}.txt
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
          sw_vers
          c++ --version

      - name: Build and load the extension
        id: build
        run: python -c "import torch_fm_attn"

      # From here on, one failure does not hide the other results.
      - name: Compile every variant with Apple's Metal compiler
        run: |
          # From Xcode 26 on, the Metal compiler is a separate download.
          xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
          python tests/variants.py --all --write build/variants
          find build/variants/310 -name '*.metal' -print0 | xargs -0 -P "$(sysctl -n hw.ncpu)" -I {} \
            xcrun -sdk macosx metal -std=metal3.1 -fno-fast-math -mmacosx-version-min=14.0 -c {} -o {}.air

      - name: Compile the variants for the M5's matrix units
        if: ${{ !cancelled() && steps.build.outcome == 'success' && matrix.runner == 'macos-26' }}
        run: |
          find build/variants/400 -name '*.metal' -print0 | xargs -0 -P "$(sysctl -n hw.ncpu)" -I {} \
            xcrun -sdk macosx metal -std=metal4.0 -fno-fast-math -mmacosx-version-min=26.2 -c {} -o {}.air

      - name: Check the CPU back end
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: python -m torch_fm_attn check --device cpu

      - name: Test all that needs no GPU
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        # The generation example chooses the GPU by itself.
        run: python -m pytest -n auto -m "not mps" -k "not test_generate_answers_a_question"

      - name: Ask whether the GPU is usable
        id: gpu
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: |
          if python .github/gpu_probe.py; then
            echo "usable=true" >> "$GITHUB_OUTPUT"
          else
            echo "::warning::This runner's GPU cannot multiply SIMD-group matrices, so no kernel ran on it."
          fi

      - name: Check the GPU
        if: ${{ !cancelled() && steps.gpu.outputs.usable == 'true' }}
        run: python -m torch_fm_attn check --device mps

      - name: Run the whole suite
        if: ${{ !cancelled() && steps.gpu.outputs.usable == 'true' }}
        run: python -m pytest
