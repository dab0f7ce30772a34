site_name: fluxlike
site_description: Flux.jl's way of writing neural networks, in Python, on JAX
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes]
extra_css: [theme/manual.css]
hooks: [docs/theme/search_names.py]
exclude_docs: |
  *.py
  __pycache__/
nav:
  - Start: index.md
  - Guide:
      - guide/first-model.md
      - guide/values.md
      - guide/ties.md
      - guide/modes.md
      - guide/devices.md
      - guide/training.md
      - guide/surprises.md
      - guide/debugging.md
      - from-pytorch.md
      - from-flux.md
  - Building:
      - containers.md
      - sequences.md
      - masks.md
      - layers.md
      - editing.md
      - stacks.md
      - transforms.md
  - Training:
      - data.md
      - losses.md
      - optimisers.md
      - training.md
      - metrics.md
      - callbacks.md
      - resuming.md
      - loops.md
      - sweeps.md
  - Running:
      - compiling.md
      - precision.md
      - scaling.md
      - saving.md
      - serving.md
  - Pretrained models:
      - models.md
      - generating.md
      - fine-tuning.md
      - quantising.md
  - In and out:
      - importing.md
      - tracing.md
      - flux-files.md
      - exporting.md
  - Examples:
      - examples/index.md
      - examples/pinn.md
      - examples/unet.md
      - examples/graph.md
      - examples/browser.md
  - Reference:
      - reference/index.md
      - reference/structure.md
      - reference/basic.md
      - reference/containers.md
      - reference/convolution.md
      - reference/normalisation.md
      - reference/sequences.md
      - reference/activations.md
      - reference/initialisers.md
      - reference/losses.md
      - reference/data.md
      - reference/gradients.md
      - reference/training.md
      - reference/devices.md
      - reference/files.md
      - reference/models.md
      - reference/errors.md
      - reference/limits.md
  - The project:
      - performance.md
      - stability.md
      - architecture.md
      - file-format.md
markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  anchors: warn
plugins:
  - search:
      # A dot does not separate, so `fl.gpu` is one word.
      separator: '[\s\-,;:=()\[\]"]+'
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list  # a table of arguments is wider than a phone
            heading_level: 2
            inherited_members: [__init__, __call__, unwrap]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
