# shellcheck shell=bash
# PyTorch, what builds and tests the wheel, and C++ for the test of weft.h.
conda_env torch 'pytorch-cpu>=2.14' 'python>=3.13' numpy pytest pip setuptools wheel
apt_install g++
