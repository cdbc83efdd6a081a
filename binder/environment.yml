# Binder has no GPU and 2 GB of memory, so this takes CPU builds. The reports there are estimates.
channels:
  - conda-forge
dependencies:
  - python=3.14 # TensorFlow has no build for 3.15
  - jupyterlab>=4 # the report's renderer needs version 4
  - pytorch-cpu>=2.10
  - numpy<2.6 # TensorFlow 2.22 cannot be imported with 2.6
  - pip
  - pip:
      # conda-forge's TensorFlow and PyTorch need different versions of libprotobuf.
      - tensorflow-cpu>=2.22
