# shellcheck shell=bash
# PyTorch, what builds and tests the wheel, and C++ for the test of weft.h.
conda_env torch pytorch-cpu numpy pytest pip setuptools wheel
apt_install g++
