# shellcheck shell=bash
# The PTX assembler of the oldest driver that weft supports.
if [ "$(uname -m)" = x86_64 ]; then conda_env ptxas 'cuda-nvcc-tools=12.0'; fi
