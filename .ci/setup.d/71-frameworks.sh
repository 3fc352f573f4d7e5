# shellcheck shell=bash
# What the PyTorch examples import, and a cache for the tests of installing.
conda_env torch transformers accelerate lightning ccache
