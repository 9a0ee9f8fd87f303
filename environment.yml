# The GPU workstation. thinklab goes in without its dependencies, because one of them is the CPU build of Paddle,
# and that and paddlepaddle-gpu overwrite each other:
#
#   conda env create --file environment.yml
#   conda activate thinklab
#   pip install --no-deps .
name: thinklab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - cuda-version=13.0
  - cupy>=14.0
  - datasets>=3.0
  - fastapi>=0.115
  - filelock>=3.13
  - httpx>=0.27
  - huggingface_hub>=0.30
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.2
  - markupsafe>=2.1
  - matplotlib>=3.8
  - ml_dtypes>=0.5
  - numpy>=2.1
  - openpyxl>=3.1
  - pandas>=2.3
  - papermill>=2.6
  - psutil>=5.9
  - pyarrow>=16
  - pydantic>=2.7
  - python-xxhash>=3.4
  - safetensors>=0.5
  - scipy>=1.13
  - setuptools
  - tenacity>=8.3
  - tokenizers>=0.21
  - tqdm>=4.66
  - transformers>=5.0
  - uvicorn>=0.30
  - pip
  - pip:
      - --extra-index-url https://www.paddlepaddle.org.cn/packages/stable/cu130/
      - paddlepaddle-gpu>=3.3,<4
      - chardet>=7.7,<8
      - math-core>=0.9,<0.10
      - math-verify>=0.9,<0.10
