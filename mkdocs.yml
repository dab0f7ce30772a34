site_name: fluxlike
site_description: Flux.jl's way of writing neural networks, in Python, on JAX
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes]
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
      - layers.md
      - editing.md
      - composing.md
      - masks.md
  - Training:
      - data.md
      - training.md
      - loops.md
      - sweeps.md
      - project.md
      - compiling.md
      - precision.md
      - devices.md
      - saving.md
  - In and out:
      - models.md
      - generating.md
      - fine-tuning.md
      - quantising.md
      - importing.md
      - tracing.md
      - serving.md
      - exporting.md
  - Examples:
      - examples/index.md
      - examples/pinn.md
      - examples/unet.md
      - examples/graph.md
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
  - Inside:
      - performance.md
      - architecture.md
      - file-format.md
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
            heading_level: 2
            inherited_members: [__init__, __call__, unwrap]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
