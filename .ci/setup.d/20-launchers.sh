# The launchers that weft is tested under, which are also the benchmarks' peers.
apt_install iproute2 openmpi-bin libopenmpi-dev slurmctld slurmd slurm-client
conda_env mpich mpich
conda_env openmpi openmpi
