# `make docs` builds this. docs/generate.py adds the home page and the reference.
site_name: snapsde
site_description: Learn a stochastic differential equation from snapshots of a population
strict: true
use_directory_urls: false  # So that the site also opens from a folder.
hooks: [docs/generate.py]
exclude_docs: |
  generate.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Nothing is fetched from other sites.
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core, sweeps]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            docstring_style: null
            filters: ["!^_"]
            extensions: ["docs/generate.py:Docstrings"]

nav:
  - Home: index.md
  - Tutorials:
      - quickstart.md
      - tutorial-table.md
      - tutorial-cells.md
      - tutorial-doses.md
  - How to:
      - First steps:
          - troubleshooting.md
          - summary.md
          - no-formula.md
      - Describe your experiment:
          - experiments.md
          - growth.md
          - conditions.md
          - counts.md
          - noise.md
          - particles.md
          - hidden.md
          - boundaries.md
          - interactions.md
          - extending.md
      - Use a fit:
          - fates.md
          - questions.md
          - predicting.md
          - scanpy.md
          - choosing.md
          - planning.md
  - Studies:
      - sweeps.md
      - own-studies.md
      - tracking.md
      - clusters.md
  - Methods: methods.md
  - Reference:
      - glossary.md
      - data.md
      - fitting.md
      - formats.md
      - commands.md
      - python.md
  - Results:
      - evidence.md
      - benchmark.md
      - results.md
      - speed.md
  - Development:
      - development.md
      - kernel.md
