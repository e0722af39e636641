# Build it with scripts/docs, which makes `docs_dir`. With no `nav`, every page is listed.
site_name: tljax
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
strict: true

validation:
  links:
    not_found: warn
    anchors: warn
    absolute_links: warn
    unrecognized_links: warn

exclude_docs: |
  __pycache__/
  *.so

theme: readthedocs

markdown_extensions:
  - pymdownx.highlight:
      use_pygments: false # The theme highlights code itself.
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that a link works in the repository and on the site alike.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/fence_examples.py, scripts/show_options.py]
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
