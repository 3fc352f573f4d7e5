# The linters. mypy shares PyTorch's environment so that it sees PyTorch's types.
conda_env lint 'golangci-lint=2.12' shellcheck
conda_env torch 'pytorch-cpu>=2.14' 'python>=3.13' numpy ruff mypy pytest pip setuptools wheel
