site_name: marginboost
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from the network. Pygments colours the code instead.
  navigation_depth: 2
extra_css: [style.css]
hooks: [scripts/mkdocs_math.py]
validation:
  anchors: warn
nav:
  - Quick start: index.md
  - Reviewing a model:
      - Does the model hold up?: review.md
      - The checks: checks.md
      - A validator's walk-through: validation.md
      - The model as deployed: deployed-models.md
      - Monitoring over time: monitoring.md
      - Which features did it: contributions.md
      - How each feature moves the score: effects.md
      - Other libraries' models: models.md
  - Understanding margins:
      - AdaBoost by hand: by-hand.md
      - Reading margins: margins.md
      - Figures and the report: figures.md
  - Fitting a model:
      - Fitting AdaBoost: fitting.md
      - Seeing and exporting a model: exporting.md
      - Coming from scikit-learn: scikit-learn.md
  - Data:
      - Reading files: files.md
      - Dask: dask.md
  - Reference:
      - Glossary: glossary.md
      - Python: api.md
      - Commands: commands.md
      - The model file: file-format.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
markdown_extensions:
  - tables
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            filters: ["!^_", "!^build_table$"]
            docstring_style: numpy
            docstring_options:
              warn_missing_types: false
