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
  - Will it work?:
      - docs/check.md
      - docs/devices.md
      - docs/memory.md
      - docs/latency.md
      - docs/calibrate.md
  - Mend, shrink and ship:
      - docs/fix.md
      - docs/optimize.md
      - docs/export.md
  - Run and test:
      - docs/run.md
      - docs/files.md
      - docs/eval.md
      - docs/stream.md
      - docs/golden.md
      - docs/diff.md
  - Python:
      - docs/interpreter.md
      - docs/extending.md
      - docs/api.md
  - Reference:
      - docs/operators.md
      - docs/arithmetic.md
      - docs/beyond-tflm.md
      - docs/performance.md
  - Inside:
      - docs/architecture.md
      - docs/native.md
      - docs/contributing.md
