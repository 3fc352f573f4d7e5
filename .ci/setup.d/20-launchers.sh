# The launchers that weft is tested under, which are also the benchmarks' peers.
apt_install iproute2 openmpi-bin libopenmpi-dev slurmctld slurmd slurm-client
conda_env mpich mpich
conda_env openmpi openmpi
if [ "$(uname -m)" = x86_64 ]; then conda_env intelmpi impi_rt; fi
