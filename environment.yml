# The GPU workstation, with Paddle's GPU build and thinklab itself. In a clone:
#
#   conda env create --file environment.yml
#   conda activate thinklab
name: thinklab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - cuda-version=13.0
  - cupy>=14.0
  - setuptools # Paddle imports it without declaring it
  - pip
  - pip:
      - --extra-index-url https://www.paddlepaddle.org.cn/packages/stable/cu130/
      - paddlepaddle-gpu>=3.3,<4
      - .[notebooks,server]
