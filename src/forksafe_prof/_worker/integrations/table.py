"""The one list of integrations. Nothing else outside an integration's own module or folder names one."""

from forksafe_prof._worker.integrations.contract import Integration
from forksafe_prof._worker.integrations.dask import DaskIntegration
from forksafe_prof._worker.integrations.gevent import GeventIntegration
from forksafe_prof._worker.integrations.gunicorn import GunicornIntegration
from forksafe_prof._worker.integrations.ipython import IPythonIntegration
from forksafe_prof._worker.integrations.mpi import MpiIntegration
from forksafe_prof._worker.integrations.multiprocessing import MultiprocessingIntegration
from forksafe_prof._worker.integrations.profilers import ProfilersIntegration
from forksafe_prof._worker.integrations.ray import RayIntegration
from forksafe_prof._worker.integrations.torch.integration import TorchIntegration
from forksafe_prof._worker.integrations.xdist import XdistIntegration

# Each hook is called in this order. It matters only for roles: torch and Dask go by multiprocessing's name
# for a process, torch's rank comes before MPI's, and the rest name only a process that has no name yet.
INTEGRATIONS: tuple[Integration, ...] = (
    MultiprocessingIntegration(),
    TorchIntegration(),
    MpiIntegration(),
    DaskIntegration(),
    RayIntegration(),
    GunicornIntegration(),
    XdistIntegration(),
    GeventIntegration(),
    ProfilersIntegration(),
    IPythonIntegration(),
)
