site_name: fluxlike
site_description: Flux.jl's way of writing neural networks, in Python, on JAX
theme:
  name: material
  font: false
nav:
  - Tutorial: index.md
  - Writing a layer: layers.md
  - Composing: composing.md
  - Training: training.md
  - A real project: project.md
  - Devices and scaling: devices.md
  - Plain calls and serving: serving.md
  - Saving: saving.md
  - Pretrained models: models.md
  - Importing: importing.md
  - Tracing a PyTorch module: tracing.md
  - Exporting: exporting.md
  - Coming from Flux: from-flux.md
  - Coming from PyTorch: from-pytorch.md
  - Performance: performance.md
  - Architecture: architecture.md
  - Reference: reference.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: [__init__, unwrap]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
