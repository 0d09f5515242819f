"""The variables in which MPI's launchers tell a process its rank."""

# By the rank's variable: the one with the number of ranks, if there is one. In order of precedence: an mpirun
# that starts its daemons with srun leaves its ranks the PMIX_RANK of their daemon.
MPI_RANK_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",  # Open MPI
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",  # MVAPICH
    "PMI_RANK": "PMI_SIZE",  # MPICH, Intel MPI, srun --mpi=pmi2
    "PMI_ID": "",  # MPICH with -pmi-port
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",  # PMIx has no variable for the number, but srun does
}
