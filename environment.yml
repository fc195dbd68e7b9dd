# Only what PyPI lacks: Python, Java (SPICE runs on no release after 11) and a compiler for
# torch.compile. ./run adds detectron2 and spaCy's English model. The rest is in pyproject.toml.
name: refinecap
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - openjdk=11
  - cxx-compiler
  - pip
