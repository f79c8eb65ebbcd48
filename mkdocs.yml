site_name: tff_fl
use_directory_urls: false  # So that site/index.html opens without a server.
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py\n__pycache__/"
hooks: [docs/generated_pages.py]
markdown_extensions: [tables, fenced_code, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            heading_level: 2
            members_order: source
            filters: ["!^_"]
            docstring_options: {warnings: false}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Overview: index.md
  - Tutorials: [tutorial.md, tutorial_python.md]
  - Bring your data: [data.md, text.md, recommend.md, series.md, schema.md]
  - Bring your model: [models.md, pretrained.md]
  - Give clients a part of it: [keys.md, submodels.md, tiers.md, depth.md]
  - Choose how it trains:
      - whole_models.md
      - drift.md
      - personalisation.md
      - compression.md
      - robustness.md
      - privacy.md
      - samplers.md
      - clock.md
  - Run and compare: [runs.md, metrics.md, reports.md, saved_models.md, runtime.md]
  - Add your own method: [rules.md, selections.md, flags.md, tff.md, examples.md]
  - Results: [results.md, performance.md]
  - Reference:
      - glossary.md
      - errors.md
      - combinations.md
      - papers.md
      - formats.md
      - outputs.md
      - costs.md
      - keras.md
      - slicing.md
      - hooks.md
      - api.md
      - commands.md
      - changelog.md
  - Contributing: [architecture.md, build_notes.md]
