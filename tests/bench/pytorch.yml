# The PyTorch peer of ./run bench. Unlike pip's, this build comes without CUDA's gigabytes.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2.10
