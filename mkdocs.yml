site_name: microtwin
docs_dir: build/manual # Links to the README, the pages and what they refer to. `make docs` lays them.
site_dir: build/site
use_directory_urls: false
theme: readthedocs
exclude_docs: __pycache__/
not_in_nav: /examples/
validation:
  omitted_files: warn
  anchors: warn
nav:
  - README.md
  - docs/tutorial.md
  - docs/glossary.md
  - Will it run:
      - docs/check.md
      - docs/fix.md
      - docs/devices.md
  - Make it fit:
      - docs/memory.md
      - docs/quantize.md
      - docs/optimize.md
  - Make it fast:
      - docs/latency.md
      - docs/calibrate.md
  - Prove it:
      - docs/run.md
      - docs/files.md
      - docs/eval.md
      - docs/stream.md
      - docs/diff.md
      - docs/golden.md
  - Ship it:
      - docs/compile.md
      - docs/export.md
  - Python:
      - docs/interpreter.md
      - docs/extending.md
      - docs/api.md
  - Reference:
      - docs/operators.md
      - docs/arithmetic.md
      - docs/beyond-tflm.md
      - docs/validation.md
  - Inside:
      - docs/architecture.md
      - docs/native.md
      - docs/contributing.md
