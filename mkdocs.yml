site_name: meta-rl
site_description: Meta-reinforcement learning for robots that find out their hidden physics and adapt
use_directory_urls: false # so that the pages also open as plain files
exclude_docs: tools/

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.top, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [style.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/tools/signatures.py]
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            signature_crossrefs: true
            show_source: false
            docstring_section_style: list

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - { name: math, class: formula, format: !!python/name:docs.tools.formulas.render "" }

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Which method?: which-method.md
  - How to:
      - Your own env: how-to/env.md
      - Your own robot: how-to/robot.md
      - A legged robot: how-to/legged.md
      - Your own network: how-to/network.md
      - Your own effect: how-to/effect.md
      - Your own losses: how-to/algorithm.md
      - Your own method: how-to/method.md
      - Your own logger: how-to/logger.md
      - Is adaptation needed?: how-to/needs-adaptation.md
      - When it does not learn: how-to/not-learning.md
      - Held-out tasks: how-to/held-out.md
      - Compare methods: how-to/compare.md
      - From a family to a paper: how-to/paper.md
      - A cluster: how-to/cluster.md
      - A GPU: how-to/gpu.md
      - Deploy a policy: how-to/deploy.md
      - Run from Python: how-to/python.md
      - Coming from ProMP: how-to/from-promp.md
  - Methods:
      - methods/inner-step.md
      - methods/promp.md
      - methods/cavia.md
      - methods/maml.md
      - methods/dice.md
      - methods/rl2.md
      - methods/varibad.md
      - methods/identify.md
      - methods/rma.md
      - methods/pearl.md
      - methods/ppo.md
      - methods/sac.md
      - methods/gail.md
      - methods/valor.md
      - methods/loop.md
  - Reference:
      - reference/commands.md
      - reference/presets.md
      - reference/configs.md
      - reference/keys.md
      - reference/families.md
      - reference/envs.md
      - reference/randomize.md
      - reference/meta-world.md
      - reference/tests.md
      - reference/run-folders.md
      - reference/datasets.md
      - reference/results.md
      - reference/performance.md
      - reference/architecture.md
  - Python API:
      - reference/api/runs.md
      - reference/api/envs.md
      - reference/api/families.md
      - reference/api/methods.md
      - reference/api/algorithms.md
      - reference/api/policies.md
      - reference/api/advantages.md
      - reference/api/scripts.md
      - reference/api/data.md
  - Glossary: glossary.md
