site_name: ptxgen
site_dir: build/site
use_directory_urls: false

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from elsewhere.

hooks: [tools/docs_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            inherited_members: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

not_in_nav: /isa/

nav:
  - Home: index.md
  - first-kernel.md
  - gemm-tutorial.md
  - status.md
  - Writing:
      - builder.md
      - instructions.md
      - conversions.md
      - lifting.md
      - tiles.md
      - hopper.md
      - blackwell.md
  - Running:
      - devices.md
      - interop.md
      - simulator.md
      - tensor-core-sums.md
      - testing.md
      - tuning.md
      - shipping.md
  - The library:
      - quantising.md
      - formats.md
      - checkpoints.md
      - gemm.md
      - gemv.md
      - experts.md
      - llm-kernels.md
      - attention.md
      - models.md
      - pytorch.md
      - kernels.md
      - benchmark.md
  - Reference:
      - cli.md
      - api.md
      - Instruction reference: isa/README.md
  - Inside:
      - architecture.md
      - developing.md
