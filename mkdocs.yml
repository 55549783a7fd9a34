site_name: Gatework
site_description: Fast recurrent networks for your own series and text
site_dir: build/site
use_directory_urls: false # The site then opens from the file system.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]

theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Getting started:
      - install.md
      - quickstart.md
      - planning.md
  - Tasks:
      - forecasting.md
      - forecast-models.md
      - forecast-speed.md
      - classical.md
      - classifying.md
      - sequences.md
      - tagging.md
      - language-models.md
      - seq2seq.md
      - evaluation.md
      - updating.md
  - Data and runs:
      - files.md
      - series-files.md
      - runs.md
      - run-format.md
      - deploying.md
      - scaling.md
  - Layers:
      - layers.md
      - precision.md
      - gpu.md
      - speed.md
      - experiments.md
  - Reference:
      - cli.md
      - api.md
      - api-nn.md
      - support.md
      - architecture.md
